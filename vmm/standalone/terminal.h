#pragma once

#include <termios.h>

#include <future>
#include <optional>

#include "base/unique_fd.h"

namespace thaw {

// Copies between our standard streams and the console's socket, so that the monitor never holds a terminal.
// One is raw meanwhile, so that Ctrl-C is the guest's and Ctrl-] ours.
class Terminal {
 public:
  Terminal(UniqueFd console, bool takes_input);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  // Once the monitor has ended. Waits a moment for its last output to be taken.
  ~Terminal();

 private:
  bool take_over_input();

  std::optional<termios> saved_mode_;
  std::future<void> output_ended_;
};

}  // namespace thaw
