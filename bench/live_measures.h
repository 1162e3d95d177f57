#pragma once

#include "bench/system.h"

// What only thaw has, through its public interface. Each takes one sample.
namespace thaw::bench {

Sample run_from_pool(const Trial& trial, const Command& command);

// Of a live sandbox in which a running process has filled 16 MiB. The clock includes starting its keeper.
Sample pause_changed(const Trial& trial, const Command& command);
Sample resume_and_run(const Trial& trial, const Command& command);
Sample fork_and_run(const Trial& trial, const Command& command);

}  // namespace thaw::bench
