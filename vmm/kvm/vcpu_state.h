#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "vmm/kvm/api.h"

namespace thaw {

// Stored as the kernel's own structures, whose layout is part of its stable interface.
struct VcpuState {
  kvm_mp_state run_state{};
  kvm_regs registers{};
  kvm_sregs special{};
  std::string xsave;
  kvm_xcrs xcrs{};
  kvm_debugregs debug{};
  kvm_lapic_state lapic{};
  std::vector<kvm_msr_entry> msrs;
  kvm_vcpu_events events{};
  void fields(auto& codec) { codec(run_state, registers, special, xsave, xcrs, debug, lapic, msrs, events); }
};

}  // namespace thaw
