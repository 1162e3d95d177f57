#pragma once

#include "vmm/machine.h"
#include "vmm/options.h"

namespace thaw {

// Runs the machine for a person: console, vsock socket and signals. Returns the exit code.
int run_standalone(Machine& machine, const MonitorOptions& options);

}  // namespace thaw
