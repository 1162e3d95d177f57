#include "base/poll.h"

#include <algorithm>
#include <array>
#include <cerrno>

namespace thaw {

int poll_until(std::span<pollfd> fds, Clock::time_point deadline) {
  constexpr std::int64_t kLongestMs = 3'600'000;
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int count = ::poll(fds.data(), fds.size(), static_cast<int>(std::clamp<std::int64_t>(left, 0, kLongestMs)));
    if (count > 0 || (count < 0 && errno != EINTR)) return count;
    if (Clock::now() >= deadline) return 0;
  }
}

bool becomes_readable(int fd, Clock::time_point deadline) {
  std::array fds{pollfd{fd, POLLIN, 0}};
  return poll_until(fds, deadline) > 0;
}

}  // namespace thaw
