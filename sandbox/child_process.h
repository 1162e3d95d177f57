#pragma once

#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace thaw {

// A word of a command line. If it has a descriptor, the child inherits that, and "fd:N" is appended to the text.
struct Argument {
  std::string text;
  int fd = -1;
};

// A program in a session of its own, with no environment, no blocked signal, /dev/null for its standard streams,
// and no descriptor but its arguments'. Destroying this kills it, and waits.
class ChildProcess {
 public:
  ChildProcess(const std::string& program, std::vector<Argument> arguments);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  void kill() const;

  // Waits for its end, and puts that in words.
  std::string describe_end() const;

 private:
  UniqueFd pidfd_;
};

}  // namespace thaw
