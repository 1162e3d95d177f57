#pragma once

#include <cstdint>

#include "sandbox/installation.h"

// A guest's writable layer is in its memory while that is small beside it, and else on a disk of its own.
namespace thaw {

constexpr bool needs_scratch_disk(std::uint64_t disk_bytes, std::uint64_t memory_bytes) {
  return disk_bytes > memory_bytes / 2;
}

// A sparse file in memory, with an empty ext4 file system that holds about `disk_bytes`.
UniqueFd format_scratch_image(std::uint64_t disk_bytes);

// An empty file without a name, for the blocks that one guest writes.
UniqueFd make_scratch_file(const Installation& installation);

// The size of one that has room for so many bytes of files.
std::uint64_t scratch_disk_bytes(std::uint64_t disk_bytes);

}  // namespace thaw
