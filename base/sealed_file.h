#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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
class NewerFormat : public BadInput {
 public:
  using BadInput::BadInput;
};

void write_sealed(int file, const FileFormat& format, std::string_view contents);

// Throws BadInput for another kind of file or any damage, and NewerFormat for a version past `format`'s.
std::string read_sealed(int file, const FileFormat& format);
std::uint32_t sealed_version(int file);  // Of one that `read_sealed` has passed.

}  // namespace thaw
