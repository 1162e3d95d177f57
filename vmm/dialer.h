#pragma once

#include <cstdint>
#include <string>

#include "base/unique_fd.h"

// How a jailed monitor gets the host's end of a connection that its guest opens. It sends the port over a
// SOCK_SEQPACKET socket, and the same message comes back, with a stream socket unless that is refused.
namespace thaw {

UniqueFd dial(int dialer, std::uint32_t port);

// Answers with the Unix socket `path_PORT`, until the monitor ends.
void answer_dials(int dialer, const std::string& path);

}  // namespace thaw
