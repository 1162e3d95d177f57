#pragma once

#include "bench/results.h"
#include "bench/system.h"

// Each takes one sample. A clock that includes a start begins before the monitor's process is spawned.
namespace thaw::bench {

Sample restore_and_run(System& system, const SandboxOptions& options, const Command& command);
Sample boot_and_run(System& system, const SandboxOptions& options, const Command& command);
Sample run_in_live_guest(System& system, const SandboxOptions& options, const Command& command);
Sample run_whole_command(const SandboxOptions& options, const Command& command);
Sample restore_from_cold_cache(System& system, const SandboxOptions& options, const Command& command);
Sample take_snapshot(System& system, const SandboxOptions& options);

// Restores, commands and teardowns: `threads` at once, each doing `each` in a row.
Sample run_many(System& system, const SandboxOptions& options, const Command& command, unsigned threads, unsigned each);
Sample hold_idle_clones(System& system, const SandboxOptions& options, const Command& command, unsigned count);

Sample stream_from_guest(System& system, const SandboxOptions& options);
Sample stream_to_guest(System& system, const SandboxOptions& options);
Sample read_disk(System& system, const SandboxOptions& options);

}  // namespace thaw::bench
