#include "base/sealed_file.h"

#include <xxhash.h>

#include <array>

#include "base/io.h"
#include "base/units.h"

namespace thaw {
namespace {

struct [[gnu::packed]] Envelope {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::uint64_t size, checksum;
};

constexpr std::uint64_t kMaxContents = 256 * kMiB;

}  // namespace

std::uint64_t checksum_of_bytes(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string sealed(const FileFormat& format, std::string_view contents) {
  if (contents.size() > kMaxContents) throw RequestError{"the ", format.name, " is too large to be read back"};
  auto bytes = std::string{format.magic};
  Encoder{bytes}(format.version, std::uint64_t{contents.size()}, checksum_of_bytes(contents));
  return bytes += contents;
}

void write_sealed(int file, const FileFormat& format, std::string_view contents) {
  const auto bytes = sealed(format, contents);
  write_at(file, std::as_bytes(std::span{bytes}), 0);
}

std::string read_sealed(int file, const FileFormat& format) {
  const auto size = file_size(file);
  Envelope envelope{};
  if (size < sizeof envelope) throw RequestError{"the ", format.name, " is truncated"};
  read_at(file, std::as_writable_bytes(std::span{&envelope, 1}), 0);
  if (std::string_view{envelope.magic.data(), envelope.magic.size()} != format.magic || envelope.version == 0) {
    throw RequestError{"this file is no ", format.name};
  }
  if (const auto version = envelope.version; version > format.version) {
    const auto readable = concat("this thaw reads up to ", format.version);
    throw NewerFormat{"the ", format.name, " has format ", version, ", and ", readable, "; use a newer one"};
  }
  if (envelope.size > size - sizeof envelope) throw RequestError{"the ", format.name, " is truncated"};
  if (envelope.size < size - sizeof envelope || envelope.size > kMaxContents) {
    throw RequestError{"the ", format.name, " is damaged: its length is wrong"};
  }
  std::string contents(envelope.size, '\0');
  read_at(file, std::as_writable_bytes(std::span{contents}), sizeof envelope);
  if (XXH3_64bits(contents.data(), contents.size()) != envelope.checksum) {
    throw RequestError{"the ", format.name, " is damaged: its checksum is wrong"};
  }
  return contents;
}

std::uint32_t sealed_version(int file) {
  std::uint32_t version = 0;
  read_at(file, std::as_writable_bytes(std::span{&version, 1}), offsetof(Envelope, version));
  return version;
}

}  // namespace thaw
