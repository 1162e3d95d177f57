#pragma once

#include <cstdint>
#include <functional>

#include "base/unique_fd.h"

namespace thaw::net {

using JoinToInit = std::function<void(int socket)>;

// A stream to this port on the guest's loopback; or, for port zero, from the next client of the guest's proxy port.
// Throws FileError, with the guest's errno if that has refused.
UniqueFd open_tunnel(const JoinToInit& join, std::uint16_t port);

}  // namespace thaw::net
