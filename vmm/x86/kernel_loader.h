#pragma once

#include <cstdint>

#include "devices/guest_memory.h"

namespace thaw {

struct LoadedKernel {
  GuestAddr entry{};
  std::uint64_t end = 0;  // The first address above it.
};

// Copies an x86-64 vmlinux into RAM that is still zero. Throws RequestError.
LoadedKernel load_kernel(int file, GuestMemory memory);

}  // namespace thaw
