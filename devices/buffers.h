#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

namespace thaw {

// A cursor over checked pieces of guest memory. Going past their end is a GuestFault.
class Buffers {
 public:
  Buffers() = default;
  Buffers(std::span<iovec> pieces, std::size_t size) : pieces_{pieces}, size_{size} {}

  std::size_t size() const { return size_; }          // What is left.
  std::size_t consumed() const { return consumed_; }  // What has been passed.

  // What is left, for vectored I/O, which `skip` then accounts for.
  std::span<const iovec> pieces() const { return pieces_; }
  void skip(std::size_t count);

  // Keeps the first `count` bytes.
  void truncate(std::size_t count);

 protected:
  void advance(std::size_t count, const auto& visit);
  bool transfer(const auto& call, int file, std::uint64_t offset, std::size_t count);
  std::span<iovec> pieces_;

 private:
  std::size_t size_ = 0, consumed_ = 0;
};

class Reader : public Buffers {
 public:
  using Buffers::Buffers;
  void read(std::span<std::byte> to);

  // Writes all that is left to a file. Returns false, with `errno` set, if that fails.
  [[nodiscard]] bool drain_to(int file, std::uint64_t offset);

  template <typename T>
    requires std::is_trivially_copyable_v<T>
  T read() {
    T value{};
    read(std::as_writable_bytes(std::span{&value, 1}));
    return value;
  }
};

class Writer : public Buffers {
 public:
  using Buffers::Buffers;
  void write(std::span<const std::byte> from);
  void write_zeros(std::size_t count);

  // Returns false if the file fails, or ends early.
  [[nodiscard]] bool fill_from(int file, std::uint64_t offset, std::size_t count);

  // Takes the last byte off the end, for a status.
  std::byte& take_last_byte();

  // Room at the front for a header that is only known once the rest is written. It may span pieces.
  template <std::size_t Size>
  struct Reserved {
    void fill(std::span<const std::byte, Size> from) { Writer{{pieces, count}, Size}.write(from); }
    iovec pieces[Size];  // NOLINT(*-c-arrays)
    std::size_t count;
  };

  template <std::size_t Size>
  void reserve(Reserved<Size>& room) {
    room.count = reserve(room.pieces, Size);
  }

 private:
  std::size_t reserve(std::span<iovec> room, std::size_t size);
};

}  // namespace thaw
