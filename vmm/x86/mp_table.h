#pragma once

#include <cstdint>

#include "devices/guest_memory.h"

namespace thaw {

// Tells the guest of its CPUs and its I/O APIC, as the MultiProcessor Specification 1.4 has it.
void write_mp_table(GuestMemory memory, std::uint32_t cpus);

}  // namespace thaw
