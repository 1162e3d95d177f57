#pragma once

#include <chrono>
#include <cstdint>

namespace thaw {

// CLOCK_MONOTONIC, which all processes of a host share.
using Clock = std::chrono::steady_clock;

inline std::int64_t monotonic_ns() { return std::chrono::nanoseconds{Clock::now().time_since_epoch()}.count(); }

inline double to_ms(Clock::duration duration) { return std::chrono::duration<double, std::milli>{duration}.count(); }

}  // namespace thaw
