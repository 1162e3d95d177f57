#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

struct archive;
struct archive_entry;

namespace thaw::images {

// Fills some of the buffer, and returns how much: nothing only at the end. Copies share their place.
using Stream = std::function<std::size_t(std::span<char>)>;
using Sink = std::function<void(std::string_view)>;

constexpr std::size_t kChunk = 128 * 1024UL;

Stream stream_of(int fd);
Stream stream_of(std::string text);

// Shows `watcher` what passes.
Stream watched(Stream stream, Sink watcher);

// Undoes gzip, zstd, xz or bzip2, and checks their checksums. Anything else passes as it is.
Stream decompressed(Stream stream);

// Writes at the end of a file of this size. Zeros become a hole.
void append_sparse(int file, std::string_view bytes, std::uint64_t size);

void drain(const Stream& stream);
std::string read_all(const Stream& stream, std::size_t limit, std::string_view what);

// The bytes that an import may still take in.
class ByteBudget {
 public:
  explicit ByteBudget(std::uint64_t limit) : limit_{limit}, left_{limit} {}
  void spend(std::uint64_t bytes);  // Throws RequestError.

 private:
  std::uint64_t limit_, left_;
};

// libarchive, reading from a stream.
class ArchiveReader {
 public:
  // `enable` chooses the formats and filters.
  ArchiveReader(Stream stream, void (*enable)(archive*));
  ArchiveReader(const ArchiveReader&) = delete;
  ArchiveReader& operator=(const ArchiveReader&) = delete;
  ~ArchiveReader() = default;

  archive* get() const { return archive_.get(); }

  // Both throw what the stream threw, or else RequestError with libarchive's complaint.
  archive_entry* next() const;                     // Null at the end.
  std::size_t read(std::span<char> buffer) const;  // From the current entry.

 private:
  std::string_view complaint() const;
  [[noreturn]] void fail() const;

  Stream stream_;
  std::vector<char> buffer_ = std::vector<char>(kChunk);
  std::exception_ptr thrown_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
};

}  // namespace thaw::images
