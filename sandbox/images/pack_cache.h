#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "sandbox/store/installation.h"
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

// Packed folders are a cache, in `mounts`. Each file's name has a hash of the folder's path, the format's version, the
// folder's fingerprint and the file's digest. A folder has one at most, which goes after a day without use.

// Takes an absolute path without links. Throws BadInput.
Asset packed_folder(const Installation& installation, const std::string& folder,
                    const std::function<void(std::string_view)>& progress);

// Returns the bytes freed.
std::uint64_t remove_packed_folders(const Installation& installation, bool all);

}  // namespace thaw
