#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

namespace thaw::fuzz {

// No handler in the product takes a logic error for bad input, so a broken invariant reaches the fuzzer or the test.
inline void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error{std::string{"it is not true that "} + invariant};
}

// Turns bytes into choices. Most values of a byte choose what a well-behaved peer would, so even random bytes get past
// magic numbers and negotiation, and no corpus is needed. Past their end, the bytes are zeros.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_{bytes} {}

  bool empty() const { return rest_.empty(); }

  template <std::integral T>
  T any() {
    T value = 0;
    rest_.remove_prefix(rest_.copy(reinterpret_cast<char*>(&value), sizeof value));
    return value;
  }

  std::uint32_t below(std::size_t limit) {
    const std::uint32_t value = limit <= 1U << 8    ? any<std::uint8_t>()
                                : limit <= 1U << 16 ? any<std::uint16_t>()
                                                    : any<std::uint32_t>();
    return static_cast<std::uint32_t>(value % limit);
  }

  bool flag() { return below(2) == 1; }
  bool rarely() { return any<std::uint8_t>() >= 250; }

  template <typename T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  std::string text(std::size_t max_size) {
    std::string taken{rest_.substr(0, below(max_size + 1))};
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Mostly `good`. Otherwise a neighbour of it, a value at which arithmetic overflows, or anything.
  template <std::unsigned_integral T>
  T spoil(T good) {
    if (!rarely()) return good;
    switch (below(4)) {
      case 0: return static_cast<T>(good + static_cast<T>(any<std::int8_t>()));
      case 1: return static_cast<T>(good ^ T{1} << below(std::numeric_limits<T>::digits));
      case 2: return static_cast<T>(any<std::int8_t>());
      default: return any<T>();
    }
  }

  // Mostly the same bytes. Otherwise some are changed, cut off or added.
  std::string damage(std::string bytes) {
    while (rarely()) {
      const auto at = below(bytes.size() + 1);
      switch (below(3)) {
        case 0: bytes.resize(at); break;
        case 1: bytes.insert(at, text(16)); break;
        default: const auto patch = text(8); bytes.replace(at, patch.size(), patch);
      }
    }
    return bytes;
  }

 private:
  std::string_view rest_;
};

}  // namespace thaw::fuzz
