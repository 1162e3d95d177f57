#pragma once

#include <string>

// The serial port's two directions, over a stream socket.
namespace thaw {

class Machine;

class ConsoleInput {
 public:
  explicit ConsoleInput(int socket) : socket_{socket} {}  // Or -1.

  // What to poll, or -1; and for how many milliseconds, or -1.
  int fd() const { return waiting_.empty() ? socket_ : -1; }
  int timeout() const;

  void pump(Machine& machine, bool readable);

 private:
  int socket_;
  std::string waiting_;
};

// A slow reader holds the guest up, as it would any program.
void write_to_console(int socket, char byte);

}  // namespace thaw
