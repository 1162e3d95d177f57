#pragma once

#include <cstdint>

#include "devices/guest_memory.h"

// Where things are in the guest. Snapshots depend on the devices' addresses and pins.
namespace thaw::layout {

// What a boot needs, below the kernel.
constexpr GuestAddr kGdt{0x1000};
constexpr GuestAddr kBootParameters{0x7000};
constexpr GuestAddr kPageTables{0x9000};  // Five pages.
constexpr GuestAddr kCommandLine{0x20000};
constexpr std::uint64_t kLowRamEnd = 0x9fc00;
constexpr GuestAddr kMpPointer{0x0};  // The first place that Linux searches.
constexpr GuestAddr kMpTable{0xf0000};
constexpr std::uint64_t kHighRamStart = 0x100000;

// In the hole.
constexpr std::uint64_t kVirtioWindows = 0xd000'0000;
constexpr std::uint64_t kIoApic = 0xfec0'0000;
constexpr std::uint64_t kLocalApic = 0xfee0'0000;
constexpr std::uint64_t kIdentityMap = 0xfffb'c000;
constexpr std::uint64_t kTaskState = 0xfffb'd000;

constexpr std::uint16_t kSerialPort = 0x3f8;
constexpr std::uint16_t kKeyboardPort = 0x64;  // There is no keyboard, only its reset line.

constexpr unsigned kSerialPin = 4;
constexpr unsigned kFirstVirtioPin = 5;

}  // namespace thaw::layout
