#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace thaw {

// Bytes that wait for a descriptor to take them, or for a frame to be whole.
class ByteQueue {
 public:
  bool empty() const { return size() == 0; }
  std::size_t size() const { return bytes_.size() - start_; }

  // Valid until the next `push`.
  std::string_view view() const { return std::string_view{bytes_}.substr(start_); }
  void pop(std::size_t count) { start_ += count; }

  void push(std::string_view data) {
    // Compacting only when half is spent moves each byte at most once, on average.
    if (start_ >= size()) {
      bytes_.erase(0, start_);
      start_ = 0;
    }
    bytes_ += data;
  }

 private:
  std::string bytes_;
  std::size_t start_ = 0;
};

}  // namespace thaw
