#include <algorithm>
#include <array>

#include "base/io.h"
#include "base/units.h"
#include "tests/support/matchers.h"
#include "vmm/kvm/vcpu.h"
#include "vmm/x86/boot.h"
#include "vmm/x86/cpuid.h"
#include "vmm/x86/layout.h"
#include "vmm/x86/msrs.h"

// What only an Intel host would check, or hand us.
namespace thaw::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

kvm_cpuid_entry2& leaf_in(Cpuid& cpuid, std::uint32_t leaf, std::uint32_t subleaf = 0) {
  const auto found =
      std::ranges::find_if(cpuid, [&](const auto& entry) { return entry.function == leaf && entry.index == subleaf; });
  if (found == cpuid.end()) throw std::out_of_range{concat("no leaf 0x", hex(leaf), '.', subleaf)};
  return *found;
}

std::vector<std::uint32_t> subleaves(const Cpuid& cpuid, std::uint32_t leaf) {
  std::vector<std::uint32_t> found;
  for (const auto& entry : cpuid) {
    if (entry.function == leaf) found.push_back(entry.index);
  }
  return found;
}

// Made up, in the shape of KVM's answer: a hybrid CPU that has a server's features too.
Cpuid supported() {
  Cpuid cpuid{
      {.function = 0, .eax = 0x20, .ebx = 0x756e'6547, .ecx = 0x6c65'746e, .edx = 0x4965'6e69},
      {.function = 1, .eax = 0x9'0672, .ebx = 0x0880'0800, .ecx = 0x76fa'b227, .edx = 0x0fab'fbff},
      {.function = 4, .index = 0, .eax = 0xfc00'4121, .ebx = 0x02c0'003f},
      {.function = 4, .index = 1, .eax = 0xfc01'c143, .ebx = 0x0240'003f},
      {.function = 4, .index = 2, .eax = 0xfc1f'c163, .ebx = 0x02c0'003f},
      {.function = 4, .index = 3},
      {.function = 7, .ebx = 0x239c'07af, .ecx = 0x1940'07ac, .edx = 0xbf58'4410},
      {.function = 0xa, .eax = 0x0730'0802},
      {.function = 0xb, .edx = 8},
      {.function = 0xd, .index = 0, .eax = 0x6'0207},
      {.function = 0xd, .index = 1, .eax = 0x1f, .ecx = 0x1800},
      {.function = 0x1f, .edx = 8},
  };
  for (const auto component : {2U, 9U, 11U, 12U, 17U, 18U}) cpuid.push_back({.function = 0xd, .index = component});
  for (const auto leaf : {0x8000'0002, 0x8000'0003, 0x8000'0004}) cpuid.push_back({.function = leaf});
  return cpuid;
}

TEST(IntelEntry, TheFirstStatePassesTheChecksOnSegmentsAndControlRegisters) {
  const auto state = enter_long_mode({.tr = {.limit = 0xffff, .type = 3, .present = 1}});
  for (const auto& segment : {state.cs, state.ss, state.ds, state.es, state.fs, state.gs}) {
    EXPECT_EQ(segment.type & 3, 3) << "accessed, and readable or writable";
    EXPECT_TRUE(segment.s && segment.present && !segment.unusable);
    EXPECT_EQ(segment.dpl, segment.selector & 3);
    EXPECT_EQ(segment.g != 0, segment.limit > 0xf'ffff);
    EXPECT_FALSE(segment.l && segment.db);
  }
  EXPECT_TRUE(state.cs.l && state.cs.type == 11);
  EXPECT_EQ(state.ss.type, 3);
  EXPECT_EQ(state.tr.type, 11) << "long mode takes only a busy 64-bit task";
  EXPECT_EQ(state.cr0 & 0xe000'0021, 0x8000'0021) << "paging, caches, native FPU errors, protection";
  EXPECT_EQ(state.cr4, 1U << 5);
  EXPECT_EQ(state.efer, 0x500U);
}

TEST(IntelEntry, KvmsOwnPagesLieInTheHoleAndApart) {
  EXPECT_GE(layout::kLocalApic, GuestMemory::kHoleStart);
  EXPECT_LE(layout::kLocalApic + kPageSize, layout::kIdentityMap);
  EXPECT_LE(layout::kIdentityMap + kPageSize, layout::kTaskState);
  EXPECT_LE(layout::kTaskState + 3 * kPageSize, GuestMemory::kHoleEnd);
}

TEST(IntelEntry, AFirstVcpuThatKvmHasNoThreadForDoesNotSpin) {
  EXPECT_FALSE(is_mere_interruption(EAGAIN, true));
  EXPECT_TRUE(is_mere_interruption(EAGAIN, false));
  EXPECT_TRUE(is_mere_interruption(EINTR, true));
  EXPECT_FALSE(is_mere_interruption(EFAULT, false));
}

TEST(IntelCpuid, TheBrandIsTheHosts) {
  auto cpuid = guest_cpuid(supported());
  std::string brand;
  for (const auto leaf : {0x8000'0002, 0x8000'0003, 0x8000'0004}) {
    const auto& entry = leaf_in(cpuid, leaf);
    const std::array words{entry.eax, entry.ebx, entry.ecx, entry.edx};
    brand.append(reinterpret_cast<const char*>(words.data()), sizeof words);
  }
  // Linux trims the padding at both ends.
  brand.resize(brand.substr(0, brand.find('\0')).find_last_not_of(' ') + 1);
  brand.erase(0, brand.find_first_not_of(' '));
  EXPECT_THAT(read_file("/proc/cpuinfo", 16 * kMiB), HasSubstr("model name\t: " + brand + '\n'));
}

TEST(IntelCpuid, NoTraceOfAHiddenFeaturesStateIsLeft) {
  auto cpuid = guest_cpuid(supported());
  EXPECT_EQ(leaf_in(cpuid, 0xd, 0).eax, 0x207U);
  EXPECT_EQ(leaf_in(cpuid, 0xd, 1).ecx, 0U);
  EXPECT_THAT(subleaves(cpuid, 0xd), ElementsAre(0, 1, 2, 9));
}

TEST(IntelCpuid, EveryLeafTellsOfTheSameTopology) {
  auto cpuid = cpuid_for_vcpu(guest_cpuid(supported()), 2, 3);
  EXPECT_EQ(leaf_in(cpuid, 1).ebx, 0x0204'0800U);
  EXPECT_EQ(leaf_in(cpuid, 4, 0).eax, 0x0c00'0121U);
  EXPECT_EQ(leaf_in(cpuid, 4, 1).eax, 0x0c00'0143U);
  EXPECT_EQ(leaf_in(cpuid, 4, 2).eax, 0x0c00'c163U);
  EXPECT_EQ(leaf_in(cpuid, 4, 3).eax, 0U);
  EXPECT_THAT(subleaves(cpuid, 0xb), ElementsAre(0, 1, 2));
  EXPECT_THAT(subleaves(cpuid, 0x1f), ElementsAre()) << "Linux would prefer it to leaf 0xb";
}

TEST(IntelCpuid, TheOtherKindOfCoreIsTheSameCpu) {
  auto small_core = supported();
  leaf_in(small_core, 1).ebx = 0x4080'0800;
  leaf_in(small_core, 4, 0).ebx = 0x01c0'003f;
  leaf_in(small_core, 4, 1).ebx = 0x03c0'003f;
  leaf_in(small_core, 0xb).edx = leaf_in(small_core, 0x1f).edx = 0x40;
  EXPECT_NO_THROW(require_same_cpu(guest_cpuid(supported()), guest_cpuid(small_core)));
  EXPECT_NO_THROW(require_same_cpu(guest_cpuid(small_core), guest_cpuid(supported())));
}

// Stored sandboxes hold these values. A mask that takes a bit from one of them would refuse those sandboxes.
TEST(IntelCpuid, ASnapshotWithNoBrandAndWithSupervisorStateIsAccepted) {
  auto saved = supported();
  leaf_in(saved, 1).ecx = 0xf7fa'3203;
  leaf_in(saved, 1).edx = 0x0f8b'fbff;
  leaf_in(saved, 7) = {.function = 7, .ebx = 0x219c'07ab, .ecx = 0x1840'070c, .edx = 0xbc00'4410};
  leaf_in(saved, 0xd).eax = 0x207;
  EXPECT_NO_THROW(require_same_cpu(saved, guest_cpuid(supported())));
}

TEST(IntelMsrs, FastStringsAreOnAndTheDebugStoreIsMarkedMissing) {
  const auto msrs = boot_msrs();
  const auto misc_enable = std::ranges::find(msrs, 0x1a0U, &kvm_msr_entry::index);
  ASSERT_NE(misc_enable, msrs.end());
  EXPECT_EQ(misc_enable->data, 0x1801U);
}

TEST(IntelMsrs, ThoseOfHiddenFeaturesAreNotSaved) {
  // VMX's capabilities, processor trace, the counters and their capabilities, and the debug store.
  for (const auto index : {0x480U, 0x491U, 0x560U, 0x570U, 0x587U, 0xc1U, 0x186U, 0x309U, 0x345U, 0x38fU, 0x600U}) {
    EXPECT_THAT(msrs_to_save({index}), Not(Contains(index)));
  }
}

TEST(IntelMsrs, TheRestKeepKvmsOrder) {
  // Feature control, MPX, speculation, TSX, XFD, the capabilities; and CPUID faulting after the MSR that permits it.
  const std::vector<std::uint32_t> listed{0x3a, 0xd90, 0x48, 0x122, 0x1c4, 0x10a, 0x1a0, 0xce, 0x140, 0x8b};
  auto saved = msrs_to_save(listed);
  saved.resize(listed.size());
  EXPECT_EQ(saved, listed);
}

}  // namespace
}  // namespace thaw::test
