#include "vmm/x86/msrs.h"

#include <algorithm>
#include <array>

namespace thaw {
namespace {

constexpr std::uint32_t kMiscEnable = 0x1a0, kMtrrDefaultType = 0x2ff;
constexpr std::uint64_t kFastStrings = 1, kMtrrsOnAndWriteBack = 1 << 11 | 6;
// On Intel, these two say that the debug store is missing by being set.
constexpr std::uint64_t kNoBranchTraceOrSampling = 1 << 11 | 1 << 12;

// Before Linux 6.7, KVM takes a written TSC that lies within a second of zero as a wish to keep the current one. A
// guest that was saved that young would see its time run backwards, so ours are born older.
constexpr std::uint64_t kFirstTsc = 1ULL << 36;

struct Range {
  std::uint32_t first, last;
};

// KVM has these, but does not list them.
constexpr auto kMtrrs = std::to_array<Range>(
    {{0x200, 0x20f}, {0x250, 0x250}, {0x258, 0x259}, {0x268, 0x26f}, {kMtrrDefaultType, kMtrrDefaultType}});

constexpr auto kLeftOut = std::to_array<Range>({
    // Writing these makes KVM write to guest memory, or restarts what a newer MSR has set up.
    {0x11, 0x12},
    {0x4b56'4d00, 0x4b56'4d00},
    // The rest belong to hidden features. Asynchronous page faults and steal time:
    {0x4b56'4d02, 0x4b56'4d03},
    {0x4b56'4d06, 0x4b56'4d07},
    // Hyper-V, VMX and SVM:
    {0x4000'0000, 0x4000'01ff},
    {0x480, 0x493},
    {0xc000'0104, 0xc000'0104},
    {0xc001'0114, 0xc001'0117},
    // Performance counters and tracing:
    {0xc1, 0xc8},
    {0x186, 0x18d},
    {0x1d9, 0x1de},
    {0x309, 0x30c},
    {0x345, 0x345},
    {0x38d, 0x3f2},
    {0x560, 0x587},
    {0x600, 0x600},
    {0xc000'0300, 0xc000'0303},
    {0xc001'0000, 0xc001'0007},
    {0xc001'0200, 0xc001'020b},
});

bool is_left_out(std::uint32_t index) {
  return std::ranges::any_of(kLeftOut, [&](Range range) { return index >= range.first && index <= range.last; });
}

}  // namespace

std::vector<kvm_msr_entry> boot_msrs() {
  return {{.index = msr::kTsc, .reserved = 0, .data = kFirstTsc},
          {.index = kMiscEnable, .reserved = 0, .data = kFastStrings | kNoBranchTraceOrSampling},
          {.index = kMtrrDefaultType, .reserved = 0, .data = kMtrrsOnAndWriteBack}};
}

std::vector<std::uint32_t> msrs_to_save(std::vector<std::uint32_t> listed) {
  std::erase_if(listed, is_left_out);
  for (const auto range : kMtrrs) {
    for (auto index = range.first; index <= range.last; ++index) listed.push_back(index);
  }
  // A deadline is turned into a delay when it is written, so the TSC has to be right by then.
  std::erase(listed, msr::kTscDeadline);
  listed.push_back(msr::kTscDeadline);
  return listed;
}

void settle_timers(std::span<VcpuState> vcpus) {
  std::uint64_t now = 0;
  for (const auto& vcpu : vcpus) {
    const auto tsc = std::ranges::find(vcpu.msrs, msr::kTsc, &kvm_msr_entry::index);
    if (tsc != vcpu.msrs.end()) now = std::max<std::uint64_t>(now, tsc->data);
  }
  for (auto& vcpu : vcpus) {
    for (auto& entry : vcpu.msrs) {
      // No deadline can mean that one has just expired, and its interrupt is in no saved register. A spare interrupt
      // is harmless; a lost one leaves the guest asleep.
      if (entry.index == msr::kTsc || (entry.index == msr::kTscDeadline && entry.data == 0)) entry.data = now;
    }
  }
}

}  // namespace thaw
