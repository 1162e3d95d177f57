#pragma once

#include <sys/random.h>

#include <array>
#include <string>

#include "base/error.h"

namespace thaw {

constexpr std::size_t kRandomNameSize = 12;

// Hexadecimal digits.
inline std::string random_name() {
  std::array<unsigned char, kRandomNameSize> bytes{};
  check(::getentropy(bytes.data(), bytes.size()), "getting entropy");
  std::string name;
  for (const auto byte : bytes) name += hex(byte % 16U);
  return name;
}

}  // namespace thaw
