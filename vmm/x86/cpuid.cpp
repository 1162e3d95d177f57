#include "vmm/x86/cpuid.h"

#include <cpuid.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "base/error.h"

namespace thaw {
namespace {

using Entry = kvm_cpuid_entry2;

struct Word {
  std::uint32_t leaf, subleaf;
  std::uint32_t Entry::* reg;
};

constexpr std::uint32_t bits(auto... numbers) { return ((1U << numbers) | ...); }

constexpr std::uint32_t kKvmFeatures = 0x4000'0001, kExtended = 0x8000'0000;
constexpr Word kBasicEcx{1, 0, &Entry::ecx}, kBasicEdx{1, 0, &Entry::edx};
constexpr Word kStructuredEbx{7, 0, &Entry::ebx}, kStructuredEcx{7, 0, &Entry::ecx}, kStructuredEdx{7, 0, &Entry::edx};
constexpr Word kStructuredMore{7, 1, &Entry::eax};
constexpr Word kExtendedEcx{kExtended + 1, 0, &Entry::ecx};
constexpr Word kParavirtual{kKvmFeatures, 0, &Entry::eax};

// XSAVE's components for hidden features: AMX, which some hosts list unasked; then processor trace, CET, branch
// records.
constexpr std::uint32_t kHiddenUserState = bits(17, 18), kHiddenSupervisorState = bits(8, 11, 12, 15);

struct Bits {
  Word word;
  std::uint32_t mask;
};

constexpr std::array kHiddenFeatures{
    Bits{kBasicEcx, bits(2, 3, 4, 5, 15)},           // Debug store, MONITOR, VMX, performance capabilities.
    Bits{kBasicEdx, bits(21)},                       // Debug store.
    Bits{kStructuredEbx, bits(2, 25)},               // SGX, processor trace.
    Bits{kStructuredEcx, bits(5, 7, 24, 30)},        // UMWAIT, shadow stacks, bus-lock traps, SGX launch control.
    Bits{kStructuredEdx, bits(19, 20, 22, 24, 25)},  // Branch records, branch tracking, AMX.
    Bits{kStructuredMore, bits(17, 21)},             // FRED, AMX.
    Bits{{7, 1, &Entry::edx}, bits(8)},              // More of AMX.
    Bits{kExtendedEcx, bits(2, 10, 22, 23)},         // SVM, sampling, AMD's own topology, performance counters.
    Bits{{0xd, 0, &Entry::eax}, kHiddenUserState},
    Bits{{0xd, 1, &Entry::ecx}, kHiddenSupervisorState},
    // Kept: kvmclock and its stability, no I/O delay, and the paravirtual EOI, wake-up, IPI and yield.
    Bits{kParavirtual, ~bits(1, 3, 6, 7, 11, 13, 24)},
};

// Performance counters, topology, SGX, processor trace, AMX, SVM, AMD's topology, and memory encryption.
constexpr auto kHiddenLeaves =
    std::to_array<std::uint32_t>({0xa, 0xb, 0x12, 0x14, 0x1d, 0x1e, 0x1f, kExtended + 0xa, kExtended + 0x1d,
                                  kExtended + 0x1e, kExtended + 0x1f, kExtended + 0x22});

// A guest may have come to rely on any of these bits. KVM takes them from the CPU that the host booted on, so they do
// not depend on which core of a hybrid CPU asks, as the caches' leaves do. To hide another of them is to refuse every
// snapshot that has it.
constexpr auto kFeatureWords = std::to_array<Word>({
    kBasicEcx,
    kBasicEdx,
    kStructuredEbx,
    kStructuredEcx,
    kStructuredEdx,
    kStructuredMore,
    kExtendedEcx,
    kParavirtual,
    {7, 1, &Entry::edx},
    {0xd, 0, &Entry::eax},
    {0xd, 0, &Entry::edx},
    {0xd, 1, &Entry::eax},
    {kExtended + 1, 0, &Entry::edx},
    {kExtended + 7, 0, &Entry::edx},
    {kExtended + 8, 0, &Entry::ebx},
});

// These only say that string instructions are fast, so a guest runs as well where they are missing.
constexpr std::array kSpeedHints{Bits{kStructuredEbx, bits(9)}, Bits{kStructuredEdx, bits(4)},
                                 Bits{kStructuredMore, bits(10, 11, 12)}};

auto find(auto& cpuid, const Word& word) {
  return std::ranges::find_if(
      cpuid, [&](const Entry& entry) { return entry.function == word.leaf && entry.index == word.subleaf; });
}

std::uint32_t get(const Cpuid& cpuid, const Word& word) {
  const auto entry = find(cpuid, word);
  return entry == cpuid.end() ? 0 : (*entry).*word.reg;
}

void change(Cpuid& cpuid, const Word& word, std::uint32_t clear, std::uint32_t set) {
  const auto entry = find(cpuid, word);
  if (entry != cpuid.end()) (*entry).*word.reg = ((*entry).*word.reg & ~clear) | set;
}

std::string vendor(const Cpuid& cpuid) {
  const std::array words{get(cpuid, {0, 0, &Entry::ebx}), get(cpuid, {0, 0, &Entry::edx}),
                         get(cpuid, {0, 0, &Entry::ecx})};
  return {reinterpret_cast<const char*>(words.data()), sizeof words};
}

std::string model_name(const Cpuid& cpuid) {
  const auto signature = get(cpuid, {1, 0, &Entry::eax});
  return concat(printable(vendor(cpuid)), " family ", (signature >> 8 & 0xf) + (signature >> 20 & 0xff), " model ",
                (signature >> 4 & 0xf) | (signature >> 12 & 0xf0));
}

bool is_hidden(const Entry& entry) {
  if (entry.function != 0xd) return std::ranges::count(kHiddenLeaves, entry.function) > 0;
  return entry.index < 32 && ((kHiddenUserState | kHiddenSupervisorState) & bits(entry.index)) != 0;
}

// KVM lists the leaves of the CPU's name, but leaves them empty.
void copy_host_brand(Cpuid& cpuid) {
  for (auto& entry : cpuid) {
    if (entry.function < kExtended + 2 || entry.function > kExtended + 4) continue;
    __cpuid(entry.function, entry.eax, entry.ebx, entry.ecx, entry.edx);
  }
}

Entry topology_level(std::uint32_t level, std::uint32_t id_bits, std::uint32_t count, std::uint32_t apic_id) {
  const std::uint32_t kind = count == 0 ? 0 : level + 1;  // Thread, core, or the end of the list.
  return {.function = 0xb,
          .index = level,
          .flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
          .eax = id_bits,
          .ebx = count,
          .ecx = kind << 8 | level,
          .edx = apic_id,
          .padding = {}};
}

}  // namespace

Cpuid guest_cpuid(Cpuid supported) {
  std::erase_if(supported, is_hidden);
  copy_host_brand(supported);
  for (const auto& hidden : kHiddenFeatures) change(supported, hidden.word, hidden.mask, 0);
  change(supported, kBasicEcx, 0, bits(24, 31));  // The TSC deadline timer, and "this is a hypervisor".
  return supported;
}

Cpuid cpuid_for_vcpu(Cpuid cpuid, std::uint32_t index, std::uint32_t count) {
  const auto id_bits = static_cast<std::uint32_t>(std::bit_width(count - 1));
  const std::uint32_t ids = 1U << id_bits;
  change(cpuid, {1, 0, &Entry::ebx}, 0xffff'0000, index << 24 | ids << 16);
  change(cpuid, kBasicEdx, bits(28), count > 1 ? bits(28) : 0);
  if (vendor(cpuid) != "GenuineIntel") {
    change(cpuid, {kExtended + 8, 0, &Entry::ecx}, 0xf0ff, id_bits << 12 | (count - 1));
  }
  for (auto& entry : cpuid) {
    if (entry.function != 4 || (entry.eax & 0x1f) == 0) continue;
    const bool shared = (entry.eax >> 5 & 7) >= 3;  // Each core has its own caches below the third level.
    entry.eax = (entry.eax & 0x3fff) | (ids - 1) << 26 | (shared ? ids - 1 : 0) << 14;
  }
  cpuid.push_back(topology_level(0, 0, 1, index));
  cpuid.push_back(topology_level(1, id_bits, count, index));
  cpuid.push_back(topology_level(2, 0, 0, index));
  return cpuid;
}

void require_same_cpu(const Cpuid& saved, const Cpuid& offered) {
  if (model_name(saved) != model_name(offered)) {
    throw RequestError{"the snapshot was taken on another kind of CPU (", model_name(saved), "; this is ",
                       model_name(offered), ")"};
  }
  auto needed = saved;
  for (const auto& hint : kSpeedHints) change(needed, hint.word, hint.mask, 0);
  for (const auto& word : kFeatureWords) {
    if (const auto missing = get(needed, word) & ~get(offered, word)) {
      throw RequestError{"the snapshot was taken on a CPU with features that this one lacks (CPUID leaf 0x",
                         hex(word.leaf),
                         '.',
                         word.subleaf,
                         ", bits 0x",
                         hex(missing),
                         ")"};
    }
  }
}

}  // namespace thaw
