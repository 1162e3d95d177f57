#pragma once

#include <cstdint>
#include <string_view>

#include "base/byte_queue.h"

namespace thaw {

// One way of a relay between two stream sockets. No call waits, and it holds one read at most.
class Flow {
 public:
  Flow() = default;
  // `first` goes ahead of what is read. A byte past `limit` is dropped, and ends the flow.
  explicit Flow(std::string_view first, std::uint64_t limit = UINT64_MAX);

  bool wants_to_read() const { return !ended_ && waiting_.empty(); }
  bool wants_to_write() const { return !waiting_.empty(); }
  bool is_over() const { return ended_ && waiting_.empty(); }

  bool read_failed() const { return read_failed_; }
  bool write_failed() const { return write_failed_; }

  // Returns how many bytes it has taken.
  std::size_t read_from(int socket);
  // Passes the end on too. Call it after each read.
  void write_to(int socket);

 private:
  ByteQueue waiting_;
  std::uint64_t left_ = UINT64_MAX;
  bool ended_ = false, read_failed_ = false, write_failed_ = false;
};

}  // namespace thaw
