#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/unique_fd.h"

namespace thaw::test {

UniqueFd memory_file(std::string_view contents = {});
std::string contents_of(int fd);

// The same for the same seed.
std::string random_bytes(std::size_t size, std::uint32_t seed);

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ + '/' + std::string{name}; }

  // Returns the file's path.
  std::string add(std::string_view name, std::string_view contents) const;

 private:
  std::string path_;
};

}  // namespace thaw::test
