#pragma once

#include <sys/random.h>

#include <string>

#include "base/error.h"

namespace thaw {

constexpr std::size_t kRandomNameSize = 12;

// Up to 256 hexadecimal digits.
inline std::string random_name(std::size_t size = kRandomNameSize) {
  std::string name(size, '\0');
  check(::getentropy(name.data(), size), "getting entropy");
  for (auto& byte : name) byte = kHexDigits[static_cast<unsigned char>(byte) % kHexDigits.size()];
  return name;
}

}  // namespace thaw
