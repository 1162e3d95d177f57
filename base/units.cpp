#include "base/units.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>
#include <span>

#include "base/error.h"

namespace thaw {
namespace {

struct Unit {
  std::string_view name;
  std::uint64_t factor;
};

constexpr std::uint64_t kTiB = 1024 * kGiB;
constexpr auto kSizeUnits = std::to_array<Unit>({
    {"b", 1},
    {"k", kKiB},
    {"kb", kKiB},
    {"kib", kKiB},
    {"m", kMiB},
    {"mb", kMiB},
    {"mib", kMiB},
    {"g", kGiB},
    {"gb", kGiB},
    {"gib", kGiB},
    {"t", kTiB},
    {"tb", kTiB},
    {"tib", kTiB},
});
constexpr auto kTimeUnits =
    std::to_array<Unit>({{"ms", 1}, {"", 1000}, {"s", 1000}, {"m", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}});

// Low enough that a double is exact, and that milliseconds added to a clock's nanoseconds cannot overflow.
constexpr double kMaxBytes = 0x1p50;
constexpr double kMaxMilliseconds = 0x1p40;

bool equal_ignoring_case(std::string_view lower, std::string_view text) {
  return std::ranges::equal(lower, text,
                            [](char a, char b) { return a == (b >= 'A' && b <= 'Z' ? b - 'A' + 'a' : b); });
}

std::optional<std::uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units, double limit) {
  const auto digits = text.substr(0, text.find_first_not_of("0123456789."));
  double number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, std::chars_format::fixed);
  if (error != std::errc{} || end != digits.end()) return std::nullopt;
  for (const auto& unit : units) {
    if (!equal_ignoring_case(unit.name, text.substr(digits.size()))) continue;
    const double value = number * static_cast<double>(unit.factor);
    if (value > limit) return std::nullopt;
    return std::max<std::uint64_t>(static_cast<std::uint64_t>(std::round(value)), value > 0 ? 1 : 0);
  }
  return std::nullopt;
}

}  // namespace

std::uint64_t parse_size(std::string_view option, std::string_view text) {
  const auto bytes = parse_quantity(text, kSizeUnits, kMaxBytes);
  if (!bytes)
    throw RequestError{option, ": ", quote(text), " is not a size; give a number and a unit, as in 256M or 2G"};
  return *bytes;
}

std::chrono::milliseconds parse_duration(std::string_view option, std::string_view text) {
  const auto count = parse_quantity(text, kTimeUnits, kMaxMilliseconds);
  if (count.value_or(0) == 0) {
    throw RequestError{option, ": ", quote(text), " is not a usable time; give one above zero, as in 500ms, 5s or 2m"};
  }
  return std::chrono::milliseconds{count.value_or(0)};
}

std::uint32_t parse_count(std::string_view option, std::string_view text) {
  const auto count = parse_number(text).value_or(0);
  if (count == 0 || count > std::numeric_limits<std::uint32_t>::max()) {
    throw RequestError{option, ": ", quote(text), " is not a count; give a whole number above zero"};
  }
  return static_cast<std::uint32_t>(count);
}

std::string format_size(std::uint64_t bytes) {
  for (const auto& unit : {Unit{"G", kGiB}, Unit{"M", kMiB}, Unit{"K", kKiB}}) {
    if (bytes != 0 && bytes % unit.factor == 0) return concat(bytes / unit.factor, unit.name);
  }
  return concat(bytes, 'B');
}

}  // namespace thaw
