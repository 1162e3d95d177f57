#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace thaw {

// Starts a thread that takes none of the embedder's signals.
template <typename Work>
std::thread start_quiet_thread(Work&& work) {
  struct Blocked {
    Blocked() {
      sigset_t all;
      ::sigfillset(&all);
      ::pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Blocked() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const blocked;
  return std::thread{std::forward<Work>(work)};
}

}  // namespace thaw
