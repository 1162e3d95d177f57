#pragma once

#include "bench/results.h"
#include "thaw/sandbox.h"

// What only thaw has, through its public interface. Each takes one sample.
namespace thaw::bench {

Sample run_from_pool(const SandboxOptions& options, const Command& command);

// Of a live sandbox in which a running process has filled 16 MiB. The clock includes starting its keeper.
Sample pause_changed(const SandboxOptions& options, const Command& command);
Sample resume_and_run(const SandboxOptions& options, const Command& command);
Sample fork_and_run(const SandboxOptions& options, const Command& command);

}  // namespace thaw::bench
