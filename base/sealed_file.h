#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/codec.h"
#include "base/error.h"

// The envelope of what is stored: 8 bytes that name the kind, a 32-bit format version, the contents' 64-bit
// length and XXH3 checksum, and the contents.
namespace thaw {

struct FileFormat {
  std::string_view magic;
  std::string_view name;  // For messages.
  std::uint32_t version;  // The newest.
};

// The file may well be whole.
class NewerFormat : public RequestError {
 public:
  using RequestError::RequestError;
};

std::uint64_t checksum_of_bytes(std::string_view bytes);

std::string sealed(const FileFormat& format, std::string_view contents);
void write_sealed(int file, const FileFormat& format, std::string_view contents);

// Throws RequestError for another kind of file or any damage, and NewerFormat for a version past `format`'s.
std::string read_sealed(int file, const FileFormat& format);
std::uint32_t sealed_version(int file);  // Of one that `read_sealed` has passed.

// Decodes the contents as the file's own version has them.
template <typename T>
T read_encoded(int file, const FileFormat& format) {
  const auto contents = read_sealed(file, format);
  return decode<T>(contents, sealed_version(file));
}

}  // namespace thaw
