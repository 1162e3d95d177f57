#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/draft.h"
#include "base/io.h"

namespace thaw::test {

using thaw::memory_file;
std::string contents_of(int fd);

// The same for the same seed.
std::string random_bytes(std::size_t size, std::uint32_t seed);

class TempFolder : public Draft {
 public:
  TempFolder() : Draft{"/tmp/thaw-test-"} {}

  std::string operator/(std::string_view name) const { return path() + '/' + std::string{name}; }

  // Returns the file's path.
  std::string add(std::string_view name, std::string_view contents) const;
};

}  // namespace thaw::test
