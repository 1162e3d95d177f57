#pragma once

#include <linux/filter.h>

#include <cstdint>
#include <span>

namespace thaw {

// The monitor's seccomp filters, which compile_filter.cpp writes at build time so that no start pays for it.
extern const std::span<const sock_filter> kFilter;
// Stands in for missing namespaces while the monitor reads its files and makes its VM.
extern const std::span<const sock_filter> kSetUpFilter;

// Stands in the filter for the monitor's process id.
constexpr std::uint32_t kOwnProcess = 0x7fff'7ead;

}  // namespace thaw
