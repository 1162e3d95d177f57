#pragma once

#include <csignal>
#include <functional>
#include <optional>
#include <stop_token>
#include <thread>

#include "base/quiet_thread.h"
#include "thaw/process.h"

namespace thaw {

// While it exists, a request to stop kills the command or interrupts the cell. The one who asks never waits for that.
class Stopper {
 public:
  Stopper(Process& process, bool is_cell, const std::stop_token& stop) {
    callback_.emplace(stop, [this, &process, is_cell] {
      try {
        is_cell ? interrupt(process) : process.signal(SIGKILL);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its timeout will end it.
      }
    });
  }
  Stopper(const Stopper&) = delete;
  Stopper& operator=(const Stopper&) = delete;
  ~Stopper() {
    callback_.reset();
    if (interrupter_.joinable()) interrupter_.join();
  }

 private:
  // A cell may miss or ignore one SIGINT. Once it is detached, the init insists.
  void interrupt(Process& cell) {
    interrupter_ = start_quiet_thread([&cell] {
      try {
        cell.detach();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it had not started, or the VM has ended.
      }
    });
  }

  std::thread interrupter_;
  std::optional<std::stop_callback<std::function<void()>>> callback_;
};

}  // namespace thaw
