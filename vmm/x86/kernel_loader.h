#pragma once

#include <cstdint>

#include "devices/guest_memory.h"
#include "vmm/ram.h"

namespace thaw {

struct LoadedKernel {
  GuestAddr entry{};
  std::uint64_t end = 0;  // The first address above it.
};

// Puts an x86-64 vmlinux into RAM that is still zero. With `map`, its whole pages are mapped instead of copied, so
// that only those that the guest uses cost anything. Throws BadInput.
LoadedKernel load_kernel(int file, Ram& ram, bool map);

}  // namespace thaw
