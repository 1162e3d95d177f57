#pragma once

#include <cstdint>
#include <string>

#include "sandbox/store/stored_files.h"

namespace thaw {

// What tells whether a folder has changed, without reading its files: each one's name, identity, size and times.
struct Fingerprint {
  std::string digits;
  std::int64_t newest_change_ns = 0;  // Unix time.
  bool operator==(const Fingerprint&) const = default;
};

// As the packer, it follows no link, and enters neither another file system nor the folder `left_out`.
Fingerprint fingerprint_of(const std::string& folder, FileId left_out);

}  // namespace thaw
