#pragma once

// linux/kvm.h, as C++ has to include it. Some releases of the kernel's headers put an empty structure before each
// flexible array. In C++ that has a size, which moves the array and changes the numbers of the ioctls.
#include <linux/stddef.h>
#undef __DECLARE_FLEX_ARRAY
#define __DECLARE_FLEX_ARRAY(TYPE, NAME) TYPE NAME[0]  // NOLINT: the kernel's name.
#include <linux/kvm.h>

#ifndef KVM_PRE_FAULT_MEMORY           // Since Linux 6.11.
struct kvm_pre_fault_memory {          // NOLINT(*-identifier-naming)
  __u64 gpa, size, flags, padding[5];  // NOLINT(*-c-arrays)
};
#define KVM_PRE_FAULT_MEMORY _IOWR(KVMIO, 0xd5, struct kvm_pre_fault_memory)
#endif

static_assert(sizeof(kvm_cpuid2) == 8 && sizeof(kvm_msrs) == 8 && sizeof(kvm_msr_list) == 4);
static_assert(sizeof(kvm_xsave) == 4096);
