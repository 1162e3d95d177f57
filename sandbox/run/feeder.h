#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>

#include "base/io.h"
#include "sandbox/model/masker.h"
#include "thaw/process.h"

namespace thaw {

// Whether reading could give anything. Knowing that /dev/null is empty saves a thread. Throws for a folder.
bool may_have_input(int fd);

// Returns 0 at the end, and once `stop` is raised. Throws RequestError.
std::size_t read_input(int fd, std::span<char> buffer, const Event& stop);

// What a command was given on standard input.
class Transcript {
 public:
  Transcript(const Variables& secrets, std::uint64_t keep_bytes) : digest_{secrets}, keep_bytes_{keep_bytes} {}

  void add(std::string_view data);

  std::string finish() { return digest_.finish(); }
  std::uint64_t size() const { return size_; }
  std::optional<std::string> text() const { return size_ <= keep_bytes_ ? std::optional{text_} : std::nullopt; }

 private:
  Digest digest_;
  std::uint64_t keep_bytes_, size_ = 0;
  std::string text_;
};

// Writes `head` to a command, and then all that comes from `fd`, on a thread of its own if that may wait.
class Feeder {
 public:
  // `fd` may be -1, and `transcript` null.
  Feeder(Process& process, std::string_view head, int fd, Transcript* transcript);
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;
  ~Feeder();  // Kills the command, unless `finish` came first.

  // For when the command is over. Throws if the input could not be read.
  void finish();

 private:
  void feed(std::string_view head, int fd);
  bool pass(std::string_view data);

  Process& process_;
  Transcript* transcript_;
  Event stop_;
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace thaw
