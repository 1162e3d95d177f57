#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/random_name.h"
#include "base/sha256.h"

namespace thaw::serve {

inline std::string new_id() { return random_name(24); }
inline std::string new_token() { return random_name(48); }

// In a time that tells nothing of the secret, not even its length.
inline bool is_secret(std::string_view given, std::string_view secret) {
  const auto one = Sha256{given}.bytes(), other = Sha256{secret}.bytes();
  volatile int difference = 0;
  for (std::size_t i = 0; i < one.size(); ++i) difference = difference | (one[i] ^ other[i]);
  return difference == 0;
}

}  // namespace thaw::serve
