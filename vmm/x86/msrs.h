#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "vmm/kvm/vcpu_state.h"

namespace thaw {

namespace msr {
constexpr std::uint32_t kTsc = 0x10, kTscDeadline = 0x6e0;
}

// What firmware would have set.
std::vector<kvm_msr_entry> boot_msrs();

// The MSRs that a snapshot holds, in the order of their restore. `listed` is KVM's list, which grows with new CPUs.
std::vector<std::uint32_t> msrs_to_save(std::vector<std::uint32_t> listed);

// Makes freshly saved vCPUs agree on the time, and makes sure that each one's timer will fire.
void settle_timers(std::span<VcpuState> vcpus);

}  // namespace thaw
