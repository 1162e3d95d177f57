#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace thaw {

// CLOCK_MONOTONIC, which all processes of a host share.
using Clock = std::chrono::steady_clock;

inline std::int64_t monotonic_ns() { return std::chrono::nanoseconds{Clock::now().time_since_epoch()}.count(); }

inline std::chrono::milliseconds unix_time() {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch());
}

inline std::int64_t to_nanoseconds(const timespec& time) {
  constexpr std::int64_t kMaxSeconds = 9'000'000'000;
  return std::clamp(time.tv_sec, -kMaxSeconds, kMaxSeconds) * std::nano::den + time.tv_nsec;
}

inline timespec to_timespec(std::int64_t nanoseconds) {
  const auto rest = nanoseconds % std::nano::den;
  return {.tv_sec = nanoseconds / std::nano::den - (rest < 0 ? 1 : 0),
          .tv_nsec = rest + (rest < 0 ? std::nano::den : 0)};
}

inline double to_ms(Clock::duration duration) { return std::chrono::duration<double, std::milli>{duration}.count(); }

}  // namespace thaw
