#pragma once

#include <cstdint>
#include <string>

#include "base/unique_fd.h"
#include "devices/guest_memory.h"
#include "vmm/kvm/api.h"

namespace thaw {

struct LoadedKernel {
  GuestAddr entry{};
  std::uint64_t end = 0;  // The first address above it.
};

// Copies an x86-64 vmlinux into RAM that is still zero. Throws RequestError.
LoadedKernel load_kernel(int file, GuestMemory memory);

// Linux's 64-bit boot protocol.

struct BootSource {
  UniqueFd kernel;
  UniqueFd initrd;  // Optional.
  std::string command_line;
};

// Puts all that the kernel expects into RAM, and returns the first CPU's registers. Throws RequestError.
kvm_regs prepare_boot(const BootSource& source, GuestMemory memory, std::uint32_t cpus);

// Turns the state after reset into long mode, on the tables that `prepare_boot` wrote.
kvm_sregs enter_long_mode(kvm_sregs special);

}  // namespace thaw
