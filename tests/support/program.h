#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/io.h"

namespace thaw::test {

using Argv = std::vector<std::string>;

// Paths in the build folder, and in the checkout.
std::string built(std::string_view name);
std::string checked_out(std::string_view name);

struct Ran {
  int code = -1;  // 128 plus the signal, if one ended it.
  std::string out, err;
};

// A program under test, with pipes for its streams. It is killed if it outlives this.
class Program {
 public:
  explicit Program(const Argv& argv);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  pid_t pid() const { return pid_; }
  void type(std::string_view input) const { write_all(in_.write_end.get(), input); }

  // Reads until standard output holds `text`. Returns false if it ends first.
  bool await_output(std::string_view text);

  Ran finish(std::string_view input = {});
  Ran finish_with_input_open();

 private:
  bool pump(std::string_view& input);

  Pipe in_, out_, err_;
  pid_t pid_ = 0;
  Ran ran_;
};

inline Ran run_program(const Argv& argv, std::string_view input = {}) { return Program{argv}.finish(input); }

// Whether `condition` comes true within two minutes.
bool eventually(const std::function<bool()>& condition);

// What /proc says of a process.

// Nothing, if it has gone.
std::string proc_file(pid_t pid, std::string_view name);
std::string proc_link(pid_t pid, std::string_view name);

// The rest of the line that begins with `label`, with single spaces between its words.
std::string field_in(const std::string& text, std::string_view label);

// Its children that run the program of this name.
std::vector<pid_t> children_named(pid_t parent, std::string_view name);

bool has_ended(pid_t pid);

// The folder of its cgroup.
std::string cgroup_of(pid_t pid);

}  // namespace thaw::test
