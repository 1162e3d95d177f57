#pragma once

#include <sha2.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/random_name.h"

namespace thaw::serve {

// 96 random bits, as whoever knows a sandbox's id can reach its public ports.
inline std::string new_id() { return random_name() + random_name(); }
inline std::string new_token() { return new_id() + new_id(); }

inline std::string sha256(std::string_view text) {
  SHA2_CTX context;
  ::SHA256Init(&context);
  ::SHA256Update(&context, reinterpret_cast<const std::uint8_t*>(text.data()), text.size());
  std::array<std::uint8_t, SHA256_DIGEST_LENGTH> digest{};
  ::SHA256Final(digest.data(), &context);
  return {digest.begin(), digest.end()};
}

// In a time that tells nothing of the secret, not even its length.
inline bool is_secret(std::string_view given, std::string_view secret) {
  const auto one = sha256(given), other = sha256(secret);
  volatile int difference = 0;
  for (std::size_t i = 0; i < one.size(); ++i) difference = difference | (one[i] ^ other[i]);
  return difference == 0;
}

}  // namespace thaw::serve
