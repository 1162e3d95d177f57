#pragma once

#include <poll.h>

#include <functional>
#include <optional>
#include <vector>

#include "base/timeline.h"

namespace thaw::init {

// One round of the init's loop: everything says what it waits for, and then `wait` calls what is due.
// An object that has registered must live until the round is over. Its descriptor may have closed by then.
class Poller {
 public:
  using Handler = std::function<void()>;

  void when_readable(int fd, Handler handler) { add(fd, POLLIN, std::move(handler)); }
  void when_writable(int fd, Handler handler) { add(fd, POLLOUT, std::move(handler)); }
  void at(Clock::time_point time, Handler handler) { timers_.push_back({time, std::move(handler)}); }

  void go_round_again() {
    at({}, [] {});
  }

  void wait();

 private:
  struct Timer {
    Clock::time_point time;
    Handler handler;
  };

  void add(int fd, short events, Handler handler);
  std::optional<timespec> time_to_first_timer() const;

  std::vector<pollfd> fds_;
  std::vector<Handler> handlers_;
  std::vector<Timer> timers_;
};

}  // namespace thaw::init
