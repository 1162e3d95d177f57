#include "devices/buffers.h"

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "devices/guest_memory.h"

namespace thaw {

// No piece is empty, so each step makes progress.
void Buffers::advance(std::size_t count, const auto& visit) {
  if (count > size_) throw GuestFault{"a buffer is too short"};
  size_ -= count;
  consumed_ += count;
  while (count > 0) {
    auto& piece = pieces_.front();
    auto* start = static_cast<std::byte*>(piece.iov_base);
    const auto step = std::min(count, piece.iov_len);
    visit(start, step);
    count -= step;
    piece = {.iov_base = start + step, .iov_len = piece.iov_len - step};
    if (piece.iov_len == 0) pieces_ = pieces_.subspan(1);
  }
}

void Buffers::skip(std::size_t count) {
  advance(count, [](std::byte*, std::size_t) {});
}

void Buffers::truncate(std::size_t count) {
  if (count > size_) throw GuestFault{"a buffer is too short"};
  while (size_ > count) {
    auto& piece = pieces_.back();
    const auto step = std::min(size_ - count, piece.iov_len);
    size_ -= step;
    piece.iov_len -= step;
    if (piece.iov_len == 0) pieces_ = pieces_.first(pieces_.size() - 1);
  }
}

// A call takes the pieces that are wanted whole, or else the start of one.
bool Buffers::transfer(const auto& call, int file, std::uint64_t offset, std::size_t count) {
  if (count > size_) throw GuestFault{"a buffer is too short"};
  while (count > 0) {
    const auto most = std::min<std::size_t>(pieces_.size(), IOV_MAX);
    std::size_t whole = 0;
    for (auto left = count; whole < most && pieces_[whole].iov_len <= left; ++whole) left -= pieces_[whole].iov_len;
    const iovec start{.iov_base = pieces_.front().iov_base, .iov_len = count};
    const auto batch = whole > 0 ? pieces().first(whole) : std::span<const iovec>{&start, 1};
    const auto result = retry_interrupted(
        [&] { return call(file, batch.data(), static_cast<int>(batch.size()), static_cast<off_t>(offset)); });
    if (result <= 0) return false;
    const auto moved = static_cast<std::size_t>(result);
    skip(moved);
    offset += moved;
    count -= moved;
  }
  return true;
}

bool Reader::drain_to(int file, std::uint64_t offset) { return transfer(::pwritev, file, offset, size()); }

void Reader::read(std::span<std::byte> to) {
  advance(to.size(), [&to](const std::byte* from, std::size_t count) {
    copy_once(to.data(), from, count);
    to = to.subspan(count);
  });
}

void Writer::write(std::span<const std::byte> from) {
  advance(from.size(), [&from](std::byte* to, std::size_t count) {
    std::memcpy(to, from.data(), count);
    from = from.subspan(count);
  });
}

void Writer::write_zeros(std::size_t count) {
  advance(count, [](std::byte* to, std::size_t length) { std::memset(to, 0, length); });
}

bool Writer::fill_from(int file, std::uint64_t offset, std::size_t count) {
  return transfer(::preadv, file, offset, count);
}

std::byte& Writer::take_last_byte() {
  if (size() == 0) throw GuestFault{"a request has no room for its status"};
  auto& last = static_cast<std::byte*>(pieces_.back().iov_base)[pieces_.back().iov_len - 1];
  truncate(size() - 1);
  return last;
}

std::size_t Writer::reserve(std::span<iovec> room, std::size_t size) {
  std::size_t count = 0;
  advance(size, [&](std::byte* start, std::size_t length) { room[count++] = {.iov_base = start, .iov_len = length}; });
  return count;
}

}  // namespace thaw
