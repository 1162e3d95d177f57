#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

namespace thaw::images {

// Reports to libthaw. Once that has gone, a report throws, which ends the work.
class Progress {
 public:
  explicit Progress(int socket) : socket_{socket} {}

  // A total of zero is unknown.
  void begin(std::string step, std::uint64_t total_bytes = 0);
  void advance(std::uint64_t bytes) { reach(done_ + bytes); }
  void reach(std::uint64_t bytes);

  void fail(const std::exception& error) const;

 private:
  void report(std::string_view text) const;

  int socket_;
  std::string step_;
  std::uint64_t done_ = 0, total_ = 0;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace thaw::images
