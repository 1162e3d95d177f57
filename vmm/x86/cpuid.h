#pragma once

#include <cstdint>

#include "vmm/kvm/vm.h"

namespace thaw {

// The CPU that a new guest sees: what KVM supports, less each feature whose state a snapshot does not hold.
Cpuid guest_cpuid(Cpuid supported);

// Adds the topology: one package, with `count` cores of one thread.
Cpuid cpuid_for_vcpu(Cpuid cpuid, std::uint32_t index, std::uint32_t count);

// Throws RequestError unless a guest that has seen `saved` can go on where a new one would see `offered`.
void require_same_cpu(const Cpuid& saved, const Cpuid& offered);

}  // namespace thaw
