#pragma once

#include <sha2.h>
#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "sandbox/model/masker.h"

namespace thaw {

// The SHA-256 of a stream with its secrets masked, so that no digest lets anyone test a guess at one.
class Digest {
 public:
  explicit Digest(const Variables& secrets = {});

  void add(std::string_view bytes);
  // Each has its size in front, so that no two lists of fields give the same stream.
  void add_field(std::string_view bytes);
  void add_field(std::uint64_t number) { add_field(std::to_string(number)); }

  // "sha256:" and the digits.
  std::string finish();

 private:
  void update(std::string_view bytes);

  SHA2_CTX context_{};
  Masker masker_;
};

std::string digest_of(std::string_view bytes, const Variables& secrets = {});

// Flushing takes milliseconds, which a file can do without if it has a checksum and may be lost.
enum class Outlasts { kKill, kPowerCut };

// A reader finds the old file or the new one, whole. Both throw BadInput.
void replace_file(const std::string& path, std::string_view contents, mode_t mode,
                  Outlasts outlasts = Outlasts::kPowerCut);
void check_replaceable(const std::string& path);

}  // namespace thaw
