#include "sandbox/images/packer/stream.h"

#include <archive.h>
#include <zlib.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/io.h"
#include "base/mapping.h"
#include "base/units.h"
#include "sandbox/images/pack_request.h"

namespace thaw::images {
namespace {

constexpr std::chrono::seconds kInterval{2};
constexpr std::size_t kMaxReport = 2000;  // An image chooses the names that a message quotes.

std::string shortened(std::string_view text) {
  return text.size() <= kMaxReport
             ? std::string{text}
             : concat(text.substr(0, kMaxReport / 2), "...", text.substr(text.size() - kMaxReport / 2));
}

using namespace std::string_view_literals;

constexpr auto kGzipMagic = "\x1f\x8b\x08"sv;
// zstd, the frame that pzstd puts before it, xz and bzip2.
constexpr std::array kOtherMagics{"\x28\xb5\x2f\xfd"sv, "\x50\x2a\x4d\x18"sv, "\xfd\x37\x7a\x58\x5a\x00"sv, "BZh"sv};
constexpr std::size_t kLongestMagic = 6;

// libarchive's own filter does not check a gzip stream's CRC.
class Gunzip {
 public:
  explicit Gunzip(Stream stream) : stream_{std::move(stream)} {
    constexpr int kGzipOnly = 16;
    if (inflateInit2(&state_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc{};
  }
  Gunzip(const Gunzip&) = delete;
  Gunzip& operator=(const Gunzip&) = delete;
  ~Gunzip() { ::inflateEnd(&state_); }

  std::size_t read(std::span<char> buffer) {
    state_.next_out = reinterpret_cast<Bytef*>(buffer.data());
    state_.avail_out = static_cast<uInt>(buffer.size());
    while (state_.avail_out == buffer.size() && has_input()) {
      if (between_members_ && *state_.next_in == 0) {  // Padding, as tar adds when it writes to a pipe.
        ++state_.next_in;
        --state_.avail_in;
        continue;
      }
      const int result = ::inflate(&state_, Z_NO_FLUSH);
      between_members_ = result == Z_STREAM_END;
      if (between_members_) {
        ::inflateReset(&state_);
      } else if (result != Z_OK) {
        throw RequestError{"the archive is damaged: ", state_.msg == nullptr ? "bad gzip data" : state_.msg};
      }
    }
    return buffer.size() - state_.avail_out;
  }

 private:
  bool has_input() {
    if (state_.avail_in != 0) return true;
    state_.next_in = reinterpret_cast<Bytef*>(input_.data());
    state_.avail_in = static_cast<uInt>(stream_(input_));
    if (state_.avail_in == 0 && !between_members_)
      throw RequestError{"the archive is damaged: its gzip data ends early"};
    return state_.avail_in != 0;
  }

  Stream stream_;
  std::vector<char> input_ = std::vector<char>(kChunk);
  z_stream state_{};
  bool between_members_ = false;
};

Stream through_libarchive(Stream stream) {
  const auto reader = std::make_shared<ArchiveReader>(std::move(stream), [](archive* handle) {
    ::archive_read_support_filter_zstd(handle);
    ::archive_read_support_filter_xz(handle);
    ::archive_read_support_filter_bzip2(handle);
    ::archive_read_support_format_raw(handle);
  });
  reader->next();
  return [reader](std::span<char> buffer) { return reader->read(buffer); };
}

}  // namespace

void Progress::begin(std::string step, std::uint64_t total_bytes) {
  step_ = std::move(step);
  done_ = 0;
  total_ = total_bytes;
  due_ = std::chrono::steady_clock::now() + kInterval;
  report(step_);
}

void Progress::reach(std::uint64_t bytes) {
  done_ = bytes;
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return;
  due_ = now + kInterval;
  const auto whole = total_ == 0 ? "" : concat(" of ", round_up(total_, kMiB) / kMiB);
  report(concat(step_, ": ", done_ / kMiB, whole, " MiB"));
}

void Progress::report(std::string_view text) const {
  if (!rpc::send(socket_, rpc::Progress{shortened(text)})) throw HostError{"nobody waits for the image any more"};
}

// A call that fails for no shortage has nearly always met a source that cannot be read.
void Progress::fail(const std::exception& error) const {
  const auto kind = kind_of(error) == ErrorKind::kCapacity ? ErrorKind::kCapacity : ErrorKind::kRequest;
  rpc::send(socket_, rpc::Failed{kind, shortened(error.what())});
}

Stream stream_of(int fd) {
  return [fd](std::span<char> buffer) { return read_some(fd, buffer); };
}

Stream stream_of(std::string text) {
  return [text = std::move(text), at = std::make_shared<std::size_t>()](std::span<char> buffer) {
    const auto count = text.copy(buffer.data(), buffer.size(), *at);
    *at += count;
    return count;
  };
}

Stream watched(Stream stream, Sink watcher) {
  return [stream = std::move(stream), watcher = std::move(watcher)](std::span<char> buffer) {
    const auto count = stream(buffer);
    watcher({buffer.data(), count});
    return count;
  };
}

Stream decompressed(Stream stream) {
  std::string start;
  for (char byte = 0; start.size() < kLongestMagic && stream({&byte, 1}) == 1;) start += byte;
  Stream whole = [head = stream_of(start), rest = std::move(stream)](std::span<char> buffer) {
    const auto count = head(buffer);
    return count != 0 ? count : rest(buffer);
  };
  if (start.starts_with(kGzipMagic)) {
    return
        [gunzip = std::make_shared<Gunzip>(std::move(whole))](std::span<char> buffer) { return gunzip->read(buffer); };
  }
  const bool is_other = std::ranges::any_of(kOtherMagics, [&](auto magic) { return start.starts_with(magic); });
  return is_other ? through_libarchive(std::move(whole)) : whole;
}

void append_sparse(int file, std::string_view bytes, std::uint64_t size) {
  const auto data = std::as_bytes(std::span{bytes});
  if (data.size() < kPageSize || !is_zero(data)) return write_at(file, data, size);
  check(::ftruncate(file, static_cast<off_t>(size + data.size())), "writing");
}

void drain(const Stream& stream) {
  for (std::vector<char> buffer(kChunk); stream(buffer) != 0;) {
  }
}

std::string read_all(const Stream& stream, std::size_t limit, std::string_view what) {
  std::string text;
  drain(watched(stream, [&](std::string_view part) {
    text += part;
    if (text.size() > limit) throw RequestError{what, " is larger than ", format_size(limit)};
  }));
  return text;
}

void ByteBudget::spend(std::uint64_t bytes) {
  if (bytes > left_) throw RequestError{"it expands past the limit of ", format_size(limit_), "; see `size_limit`"};
  left_ -= bytes;
}

ArchiveReader::ArchiveReader(Stream stream, void (*enable)(archive*))
    : stream_{std::move(stream)}, archive_{::archive_read_new(), ::archive_read_free} {
  if (!archive_) throw std::bad_alloc{};
  enable(get());
  const auto supply = [](archive*, void* context, const void** data) -> la_ssize_t {
    auto& self = *static_cast<ArchiveReader*>(context);
    *data = self.buffer_.data();
    try {
      return static_cast<la_ssize_t>(self.stream_(self.buffer_));
    } catch (...) {  // It must not unwind through C.
      self.thrown_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  };
  if (::archive_read_open(get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) fail();
}

// In the C locale libarchive warns of a name that is not ASCII, and passes on its bytes, which is what we want. In a
// UTF-8 locale it would normalise them. It may take a failure of the stream for its end.
archive_entry* ArchiveReader::next() const {
  archive_entry* entry = nullptr;
  const int result = ::archive_read_next_header(get(), &entry);
  const bool is_about_a_name =
      result == ARCHIVE_WARN && complaint().find("can't be converted") != std::string_view::npos;
  if (thrown_ || (result < ARCHIVE_OK && !is_about_a_name)) fail();
  return result == ARCHIVE_EOF ? nullptr : entry;
}

std::size_t ArchiveReader::read(std::span<char> buffer) const {
  const auto count = ::archive_read_data(get(), buffer.data(), buffer.size());
  if (count < 0 || thrown_) fail();
  return static_cast<std::size_t>(count);
}

std::string_view ArchiveReader::complaint() const {
  const char* text = ::archive_error_string(get());
  return text == nullptr ? "it cannot be read" : text;
}

void ArchiveReader::fail() const {
  if (thrown_) std::rethrow_exception(thrown_);
  throw RequestError{"the archive is damaged, or is no tar file: ", complaint()};
}

}  // namespace thaw::images
