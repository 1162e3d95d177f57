#pragma once

#include <cstdint>

#include "base/unique_fd.h"

// A guest's writable layer is in its memory while that is small beside it, and else on a disk of its own.
namespace thaw {

constexpr bool needs_scratch_disk(std::uint64_t disk_bytes, std::uint64_t memory_bytes) {
  return disk_bytes > memory_bytes / 2;
}

// The size of a scratch disk that has room for so many bytes of files.
std::uint64_t scratch_disk_bytes(std::uint64_t disk_bytes);

// A sparse file in memory, with an empty ext4 file system that holds about `disk_bytes`.
UniqueFd format_scratch_image(std::uint64_t disk_bytes);

}  // namespace thaw
