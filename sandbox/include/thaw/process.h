#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/result.h"

namespace thaw {

struct Command {
  std::vector<std::string> argv;           // No shell reads it.
  std::map<std::string, std::string> env;  // Over PATH, HOME, USER and LANG. Nothing is inherited.
  std::string workdir = "/home/user";
  std::chrono::milliseconds timeout{60'000};
  bool has_input = false;  // Whether `Process::write` feeds standard input. Without, it is empty.
};

struct Output {
  enum class Stream { kStdout, kStderr };
  Stream stream = Stream::kStdout;
  std::string data;
};

class Operation;

// A command in a sandbox. One thread may write while another reads. Destroying it kills a command that still runs.
class Process {
 public:
  static constexpr std::uint64_t kDefaultOutputLimit = 10 << 20;

  Process(Process&&) noexcept;
  Process& operator=(Process&&) noexcept;
  ~Process();

  // Waits while the command is not reading. Returns false once it takes no more.
  bool write(std::string_view input);
  void close_input();

  // To its process group. SIGKILL reaches all that it has started.
  void signal(int number);

  // Waits for output, and returns none once the command is over. A command whose output is not read stalls.
  std::optional<Output> read();

  // Both read to the end. One throws the rest of the output away; the other keeps up to `limit` bytes of each stream.
  Outcome wait();
  Result collect(std::uint64_t limit = kDefaultOutputLimit);

 private:
  friend class InitClient;
  explicit Process(std::unique_ptr<Operation> operation);

  std::unique_ptr<Operation> operation_;
};

}  // namespace thaw
