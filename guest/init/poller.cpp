#include "guest/init/poller.h"

#include <algorithm>

namespace thaw::init {

void Poller::add(int fd, short events, Handler handler) {
  fds_.push_back({.fd = fd, .events = events, .revents = 0});
  handlers_.push_back(std::move(handler));
}

std::optional<timespec> Poller::time_to_first_timer() const {
  if (timers_.empty()) return std::nullopt;
  const auto first = std::ranges::min_element(timers_, {}, &Timer::time)->time;
  const auto left = std::max(first - Clock::now(), Clock::duration::zero());
  return to_timespec(left.count());
}

void Poller::wait() {
  const auto timeout = time_to_first_timer();
  ::ppoll(fds_.data(), fds_.size(), timeout ? &*timeout : nullptr, nullptr);
  for (std::size_t i = 0; i < fds_.size(); ++i) {
    if (fds_[i].revents != 0) handlers_[i]();
  }
  for (const auto& timer : timers_) {
    if (timer.time <= Clock::now()) timer.handler();
  }
  fds_.clear();
  handlers_.clear();
  timers_.clear();
}

}  // namespace thaw::init
