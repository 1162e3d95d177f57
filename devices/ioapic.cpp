#include "devices/ioapic.h"

#include <algorithm>
#include <cstring>

namespace thaw {
namespace {

constexpr std::uint64_t kSelectOffset = 0x00, kDataOffset = 0x10;
constexpr std::uint32_t kId = 0, kVersionRegister = 1, kArbitration = 2, kFirstRoute = 0x10;
constexpr std::uint32_t kRouteRegisters = 2 * IoApicState::kPins;

constexpr std::uint64_t kVectorAndMode = 0x7ff, kLogical = 1 << 11;
constexpr std::uint64_t kReadOnlyBits = 1 << 12 | 1 << 14;  // Delivery status and remote IRR.
constexpr std::uint32_t kLocalApicAddress = 0xfee0'0000;

}  // namespace

void IoApic::read(std::uint64_t offset, std::span<std::byte> data) const {
  std::uint64_t value = 0;
  if (offset == kSelectOffset) value = state_.select;
  if (offset == kDataOffset) value = read_selected();
  std::memcpy(data.data(), &value, std::min(data.size(), sizeof value));
}

void IoApic::write(std::uint64_t offset, std::span<const std::byte> data) {
  std::uint32_t value = 0;
  std::memcpy(&value, data.data(), std::min(data.size(), sizeof value));
  if (offset == kSelectOffset) state_.select = value & 0xff;
  if (offset == kDataOffset) write_selected(value);
}

std::uint32_t IoApic::read_selected() const {
  if (state_.select == kId || state_.select == kArbitration) return state_.id;
  if (state_.select == kVersionRegister) return (IoApicState::kPins - 1) << 16 | kVersion;
  const std::uint32_t index = state_.select - kFirstRoute;
  if (index >= kRouteRegisters) return 0;
  return static_cast<std::uint32_t>(state_.routes.at(index / 2) >> (32 * (index % 2)));
}

void IoApic::write_selected(std::uint32_t value) {
  if (state_.select == kId) state_.id = value & 0xff00'0000;
  const std::uint32_t index = state_.select - kFirstRoute;
  if (index >= kRouteRegisters) return;
  const unsigned pin = index / 2, shift = 32 * (index % 2);
  auto& route = state_.routes.at(pin);
  route = ((route & ~(0xffff'ffffULL << shift)) | std::uint64_t{value} << shift) & ~kReadOnlyBits;
  if ((state_.pending & 1U << pin) != 0) raise(pin);
}

void IoApic::raise(unsigned pin) {
  const auto route = state_.routes.at(pin);
  if ((route & IoApicState::kMasked) != 0) {
    // Hardware would drop the edge, but a virtio device does not repeat it.
    state_.pending |= 1U << pin;
    return;
  }
  state_.pending &= ~(1U << pin);
  const auto destination = static_cast<std::uint32_t>(route >> 56);
  deliver_({.address = kLocalApicAddress | destination << 12 | ((route & kLogical) != 0 ? 4U : 0U),
            .data = static_cast<std::uint32_t>(route & kVectorAndMode)});
}

}  // namespace thaw
