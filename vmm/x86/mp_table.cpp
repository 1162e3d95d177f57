#include "vmm/x86/mp_table.h"

#include <array>
#include <numeric>
#include <string>

#include "base/codec.h"
#include "devices/ioapic.h"
#include "vmm/x86/layout.h"

namespace thaw {
namespace {

using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;

enum class EntryType : U8 { kProcessor, kBus, kIoApic, kInterrupt, kLocalInterrupt };

constexpr U8 kRevision = 4, kLocalApicVersion = 0x14, kEnabled = 1, kBootProcessor = 2;
constexpr U8 kBus = 0, kVectored = 0, kNmi = 1, kAllCpus = 0xff;
constexpr U16 kAsOnTheBus = 0;  // Polarity and trigger: for ISA, a rising edge.
constexpr U32 kCpuSignature = 0x600, kHasFpuAndApic = 0x201;
constexpr std::size_t kHeaderSize = 44;

void store_with_checksum(GuestMemory memory, GuestAddr addr, std::string bytes, std::size_t checksum_at) {
  bytes.at(checksum_at) = static_cast<char>(-std::accumulate(bytes.begin(), bytes.end(), 0));
  std::memcpy(memory.slice(addr, bytes.size()).data(), bytes.data(), bytes.size());
}

}  // namespace

void write_mp_table(GuestMemory memory, std::uint32_t cpus) {
  std::string entries;
  U16 count = 0;
  const auto add = [&](const std::string& entry) {
    entries += entry;
    ++count;
  };
  const auto ioapic_id = static_cast<U8>(cpus);
  for (U32 cpu = 0; cpu < cpus; ++cpu) {
    const U8 flags = cpu == 0 ? kEnabled | kBootProcessor : kEnabled;
    add(encode(EntryType::kProcessor, static_cast<U8>(cpu), kLocalApicVersion, flags, kCpuSignature, kHasFpuAndApic,
               std::array<U32, 2>{}));
  }
  add(encode(EntryType::kBus, kBus) + "ISA   ");
  add(encode(EntryType::kIoApic, ioapic_id, IoApic::kVersion, kEnabled, U32{layout::kIoApic}));
  for (U8 pin = layout::kSerialPin; pin < U8{IoApicState::kPins}; ++pin) {
    add(encode(EntryType::kInterrupt, kVectored, kAsOnTheBus, kBus, pin, ioapic_id, pin));
  }
  add(encode(EntryType::kLocalInterrupt, kNmi, kAsOnTheBus, kBus, U8{0}, kAllCpus, U8{1}));

  const auto header = "PCMP" + encode(static_cast<U16>(kHeaderSize + entries.size()), kRevision, U8{0}) + "THAW    " +
                      "MICROVM     " + encode(U32{0}, U16{0}, count, U32{layout::kLocalApic}, U32{0});
  store_with_checksum(memory, layout::kMpTable, header + entries, 7);
  const auto pointer = "_MP_" + encode(static_cast<U32>(layout::kMpTable), U8{1}, kRevision, std::array<U8, 6>{});
  store_with_checksum(memory, layout::kMpPointer, pointer, 10);
}

}  // namespace thaw
