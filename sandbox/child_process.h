#pragma once

#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace thaw {

// A word of a command line. If it has a descriptor, the child inherits that, and its number is appended to the text.
struct Argument {
  std::string text;
  int fd = -1;
};

// A program with no environment, no blocked signal, /dev/null for its standard streams,
// and no descriptor but its arguments'. Destroying this kills it, and waits.
class ChildProcess {
 public:
  // In a session of its own, it gets no signal from our terminal.
  enum class Group { kItsOwn, kOurs };

  ChildProcess(const std::string& program, std::vector<Argument> arguments, Group group = Group::kItsOwn);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  int ended_fd() const { return pidfd_.get(); }  // Readable once it has ended.
  void kill() const;

  // Both wait for its end.
  bool failed() const;
  std::string describe_end() const;

 private:
  pid_t pid_;
  UniqueFd pidfd_;
};

}  // namespace thaw
