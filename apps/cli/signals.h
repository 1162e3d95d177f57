#pragma once

#include <pthread.h>

#include <csignal>
#include <initializer_list>
#include <thread>

namespace thaw::cli {

// From here on, these signals wait for `watch`. One that was inherited as ignored, as under `nohup`, stays so.
class HeldSignals {
 public:
  HeldSignals(std::initializer_list<int> numbers) {
    ::sigemptyset(&set_);
    for (const int number : numbers) {
      struct sigaction action{};
      if (::sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) ::sigaddset(&set_, number);
    }
    ::pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  }

  // The thread is never joined, so the program must leave by `_exit` while all that `handle` uses is alive.
  void watch(auto handle) const {
    std::thread{[set = set_, handle]() mutable {
      for (int number = 0; ::sigwait(&set, &number) == 0;) handle(number);
    }}.detach();
  }

 private:
  sigset_t set_{};
};

// Ends the program as the signal would have, which a shell tells apart from an exit.
inline void die_of(int number) {
  sigset_t set;
  ::sigemptyset(&set);
  ::sigaddset(&set, number);
  ::pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
  ::raise(number);
}

}  // namespace thaw::cli
