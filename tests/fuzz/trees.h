#pragma once

#include "base/io.h"
#include "base/text.h"
#include "base/units.h"
#include "sandbox/images/packer/erofs.h"
#include "tests/fuzz/input.h"

// What the packer's two targets share.
namespace thaw::fuzz {

constexpr std::uint64_t kMostImageBytes = kMiB;

inline std::string any_path(Input& in) {
  std::string path = in.pick({"a", "b", "./a", "/b", "etc"});
  for (auto parts = in.below(3); parts > 0; --parts) {
    path += '/' + (in.rarely() ? in.pick({"..", "", ".wh.", ".wh..wh..opq"}) + in.text(4)
                               : in.pick({"a", "b", "c", ".wh.a"}));
  }
  return path;
}

// Empty if it would be too large to be worth the time.
inline std::string image_of(const images::Tree& tree) {
  const images::Erofs file_system{tree};
  std::string image;
  if (file_system.size() > kMostImageBytes) return image;
  file_system.write([&](std::string_view part) { image += part; });
  require(image.size() == file_system.size(), "an image is as large as it says");
  return image;
}

inline void require_that_it_reads_back(const std::string& image) {
  const auto file = memory_file(image);
  images::Tree again{memory_file(), kMostImageBytes};
  try {
    images::add_erofs(again, file.get());
    require(image_of(again) == image, "an image that is read and written is the same");
  } catch (const RequestError& error) {
    // Links let an image nest folders deeper than a path can say.
    require(std::string_view{error.what()}.ends_with("is too long"), "what was written can be read");
  }
}

// `fill` may refuse its input. Returns 1 if it has not, and then the tree's image has to read back.
unsigned pack_and_read_back(const auto& fill) {
  images::Tree tree{memory_file(), kMostImageBytes};
  std::string image;
  try {
    fill(tree);
    image = image_of(tree);
  } catch (const RequestError&) {
    return 0;
  }
  if (!image.empty()) require_that_it_reads_back(image);
  return 1;
}

}  // namespace thaw::fuzz
