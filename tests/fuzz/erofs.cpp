#include "tests/fuzz/targets.h"
#include "tests/fuzz/trees.h"

// A build's base image, which is damaged or forged.
namespace thaw::fuzz {
namespace {

std::string any_image(Input& in) {
  images::Tree tree{memory_file(), kMostImageBytes};
  for (auto count = in.below(8); count > 0; --count) {
    const auto type = in.pick<std::uint32_t>({S_IFREG, S_IFDIR, S_IFLNK, S_IFIFO});
    const auto path = any_path(in);
    const auto contents = type == S_IFREG ? std::string(in.below(9000), 'x') : type == S_IFLNK ? any_path(in) : "";
    try {
      in.rarely() ? tree.add_hard_link(path, any_path(in))
                  : void(tree.add(path, {type | 0755}, contents.size(), images::stream_of(contents)));
    } catch (const RequestError&) {
      continue;
    }
  }
  return image_of(tree);
}

}  // namespace

unsigned erofs(std::string_view bytes) {
  Input in{bytes};
  auto image = any_image(in);
  require_that_it_reads_back(image);
  // The superblock and the inodes, with their folders' entries.
  for (auto count = in.below(4); count > 0; --count) {
    const auto at = in.rarely() ? images::kSuperblockPosition + in.below(48) : images::kBlock + in.below(1024);
    const auto patch = in.flag() ? in.text(8) : std::string(1, static_cast<char>(0x80 + in.below(16)));
    image.replace(at, patch.size(), patch);
  }
  if (in.rarely()) image.resize(in.below(image.size()));
  const auto file = memory_file(image);
  return pack_and_read_back([&](images::Tree& tree) { images::add_erofs(tree, file.get()); });
}

}  // namespace thaw::fuzz
