#include "tests/support/files.h"

#include <filesystem>
#include <random>

namespace thaw::test {

std::string contents_of(int fd) {
  std::string contents(file_size(fd), '\0');
  read_at(fd, std::as_writable_bytes(std::span{contents}), 0);
  return contents;
}

std::string random_bytes(std::size_t size, std::uint32_t seed) {
  std::minstd_rand generator{seed};
  std::string bytes(size, '\0');
  for (auto& byte : bytes) byte = static_cast<char>(generator() >> 8);
  return bytes;
}

std::string TempFolder::add(std::string_view name, std::string_view contents) const {
  auto file = *this / name;
  std::filesystem::create_directories(std::filesystem::path{file}.parent_path());
  write_file(file, contents, 0755);
  return file;
}

}  // namespace thaw::test
