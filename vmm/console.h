#pragma once

#include <termios.h>

#include <optional>
#include <string>

namespace thaw {

class Machine;

// Feeds standard input to the serial port. A terminal is raw meanwhile, so that Ctrl-C is the guest's and Ctrl-] ours.
class ConsoleInput {
 public:
  ConsoleInput();
  ConsoleInput(const ConsoleInput&) = delete;
  ConsoleInput& operator=(const ConsoleInput&) = delete;
  ~ConsoleInput();

  // What to poll, or -1; and for how many milliseconds, or -1.
  int fd() const;
  int timeout() const;

  void pump(Machine& machine, bool readable);

 private:
  std::optional<termios> saved_mode_;
  std::string waiting_;
  bool open_ = true;
};

// The serial port's output. It is written under the devices' lock, so what a stalled reader does not take is dropped.
class ConsoleOutput {
 public:
  void operator()(char byte);

 private:
  bool stalled_ = false;
};

}  // namespace thaw
