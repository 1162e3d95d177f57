#pragma once

#include <poll.h>

#include <span>

#include "base/timeline.h"

// A signal does not end these waits. Past its deadline, each still looks once.
namespace thaw {

// Returns what `poll` does.
int poll_until(std::span<pollfd> fds, Clock::time_point deadline);

// Its other end's closing counts too.
bool becomes_readable(int fd, Clock::time_point deadline);
inline bool is_readable(int fd) { return becomes_readable(fd, {}); }

}  // namespace thaw
