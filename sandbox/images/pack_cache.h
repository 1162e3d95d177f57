#pragma once

#include <functional>

#include "sandbox/store/installation.h"

// Packed folders are a cache, in `mounts`. Each file's name has a hash of the folder's path, the format's version, the
// folder's fingerprint and the file's digest. A folder has one at most, which goes after a day without use.
namespace thaw {

// Takes an absolute path without links. Throws BadInput.
Asset packed_folder(const Installation& installation, const std::string& folder,
                    const std::function<void(std::string_view)>& progress);

// Returns the bytes freed.
std::uint64_t remove_packed_folders(const Installation& installation, bool all);

}  // namespace thaw
