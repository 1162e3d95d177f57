#pragma once

#include <cstdint>

#include "devices/guest_memory.h"

// What the virtio 1.2 specification fixes for every device, and for the MMIO transport.
namespace thaw::virtio {

constexpr std::uint64_t kFeatureIndirect = 1ULL << 28;
constexpr std::uint64_t kFeatureEventIndex = 1ULL << 29;
constexpr std::uint64_t kFeatureVersion1 = 1ULL << 32;

constexpr std::uint32_t kStatusAcknowledge = 1;
constexpr std::uint32_t kStatusDriver = 2;
constexpr std::uint32_t kStatusDriverOk = 4;
constexpr std::uint32_t kStatusFeaturesOk = 8;
constexpr std::uint32_t kStatusNeedsReset = 64;

constexpr std::uint32_t kInterruptUsed = 1;
constexpr std::uint32_t kInterruptConfig = 2;

constexpr std::uint16_t kNoInterrupt = 1;  // In the available ring's flags.

struct Descriptor {
  static constexpr std::uint16_t kNext = 1, kWrite = 2, kIndirect = 4;
  bool has(std::uint16_t flag) const { return (flags & flag) != 0; }

  GuestAddr addr;
  std::uint32_t length;
  std::uint16_t flags, next;
};

struct UsedElement {
  std::uint32_t head, length;
};

enum class Register : std::uint64_t {
  kMagic = 0x000,
  kVersion = 0x004,
  kDeviceId = 0x008,
  kVendorId = 0x00c,
  kDeviceFeatures = 0x010,
  kDeviceFeaturesSelect = 0x014,
  kDriverFeatures = 0x020,
  kDriverFeaturesSelect = 0x024,
  kQueueSelect = 0x030,
  kQueueSizeMax = 0x034,
  kQueueSize = 0x038,
  kQueueReady = 0x044,
  kQueueNotify = 0x050,
  kInterruptStatus = 0x060,
  kInterruptAcknowledge = 0x064,
  kStatus = 0x070,
  kQueueDescriptorsLow = 0x080,
  kQueueDescriptorsHigh = 0x084,
  kQueueAvailableLow = 0x090,
  kQueueAvailableHigh = 0x094,
  kQueueUsedLow = 0x0a0,
  kQueueUsedHigh = 0x0a4,
  kSharedMemoryLengthLow = 0x0b0,
  kSharedMemoryLengthHigh = 0x0b4,
  kConfig = 0x100,
};

}  // namespace thaw::virtio
