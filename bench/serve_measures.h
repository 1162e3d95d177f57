#pragma once

#include "bench/results.h"
#include "bench/system.h"

namespace thaw::bench {

enum class Way {
  kE2b,     // Creates a sandbox, and then starts the command in it, as E2B's clients do.
  kNative,  // One request to /v1/run.
};

// From a client's first byte to the command's exit status, on a connection that it has open already.
// Its figure `added_ms` is that less a restore-exec, which is taken just before while the server is idle.
Sample run_through_server(const Trial& trial, const Command& command, Way way, unsigned pool_size);

}  // namespace thaw::bench
