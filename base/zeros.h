#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace thaw {

// The page must not be empty.
inline bool is_zero(std::span<const std::byte> page) {
  return page.front() == std::byte{0} && std::memcmp(page.data(), page.data() + 1, page.size() - 1) == 0;
}

}  // namespace thaw
