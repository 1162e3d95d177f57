#pragma once

#include "bench/results.h"
#include "bench/system.h"

// Each takes one sample. A clock that includes a start begins before the monitor's process is spawned.
namespace thaw::bench {

Sample restore_and_run(const Trial& trial, const Command& command);
Sample boot_and_run(const Trial& trial, const Command& command);
Sample run_in_live_guest(const Trial& trial, const Command& command);
Sample run_whole_command(const Trial& trial, const Command& command);
Sample restore_from_cold_cache(const Trial& trial, const Command& command);
Sample take_snapshot(const Trial& trial);

// Restores, commands and teardowns: `threads` at once, each doing `each` in a row.
Sample run_many(const Trial& trial, const Command& command, unsigned threads, unsigned each);
Sample hold_idle_clones(const Trial& trial, const Command& command, unsigned count);

Sample stream_from_guest(const Trial& trial);
Sample stream_to_guest(const Trial& trial);
Sample read_disk(const Trial& trial);

}  // namespace thaw::bench
