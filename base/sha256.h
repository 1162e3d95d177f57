#pragma once

#include <sha2.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace thaw {

class Sha256 {
 public:
  explicit Sha256(std::string_view first = {}) {
    ::SHA256Init(&context_);
    add(first);
  }

  void add(std::string_view bytes) {
    ::SHA256Update(&context_, reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size());
  }

  // Either ends it. A digest is "sha256:" and the hexadecimal digits.
  std::string digest() {
    std::array<char, SHA256_DIGEST_STRING_LENGTH> digits{};
    return std::string{"sha256:"} + ::SHA256End(&context_, digits.data());
  }
  std::string bytes() {
    std::array<std::uint8_t, SHA256_DIGEST_LENGTH> sum{};
    ::SHA256Final(sum.data(), &context_);
    return {sum.begin(), sum.end()};
  }

 private:
  SHA2_CTX context_{};
};

}  // namespace thaw
