#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace thaw {

constexpr std::uint64_t kKiB = 1024;
constexpr std::uint64_t kMiB = 1024 * kKiB;
constexpr std::uint64_t kGiB = 1024 * kMiB;
constexpr std::uint64_t kPageSize = 4 * kKiB;

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) { return value - value % unit; }
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) { return round_down(value + unit - 1, unit); }

// These throw RequestError, naming `option`.

// `256M`, `256MB`, `256MiB`, `1.5g`: all binary units. A bare number is refused, since tools disagree on its unit.
std::uint64_t parse_size(std::string_view option, std::string_view text);
// `500ms`, `5s`, `2m`, `1h`, `1d`. A bare number is seconds.
std::chrono::milliseconds parse_duration(std::string_view option, std::string_view text);
std::uint32_t parse_count(std::string_view option, std::string_view text);

// In the largest unit that divides it, as `parse_size` reads it.
std::string format_size(std::uint64_t bytes);

}  // namespace thaw
