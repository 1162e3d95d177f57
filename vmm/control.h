#pragma once

#include <exception>

#include "vmm/machine.h"

// The monitor's side of vmm/protocol.h.
namespace thaw {

// Runs the machine for the program at the other end of `socket`, until either of them ends.
// `entered_ns` is when this program began.
void run_controlled(Machine& machine, int socket, std::int64_t entered_ns);

// Returns false if the owner has gone.
bool report_failure(int socket, const std::exception& error);

}  // namespace thaw
