#include <climits>

#include "base/codec.h"
#include "base/io.h"
#include "base/units.h"
#include "sandbox/images/packer/erofs.h"
#include "sandbox/images/packer/erofs_format.h"

namespace thaw::images {
namespace {

constexpr std::size_t kMaxListing = 256 * kMiB;

template <typename Structure>
Structure read(int image, std::uint64_t position) {
  Structure value;
  read_at(image, std::as_writable_bytes(std::span{&value, 1}), position);
  return value;
}

class Reader {
 public:
  Reader(Tree& tree, int image)
      : tree_{tree}, image_{image}, superblock_{read<Superblock>(image, kSuperblockPosition)} {
    if (superblock_.magic != Superblock{}.magic || superblock_.block_bits != kBlockBits) {
      throw RequestError{"the base is no EROFS file system with blocks of 4K"};
    }
    waiting_.emplace_back(superblock_.root, "");
  }

  // A loop of folders ends at the tree's limit on a path's length.
  void add_all() {
    while (!waiting_.empty()) {
      const auto [number, path] = std::move(waiting_.back());
      waiting_.pop_back();
      add(number, path);
    }
  }

 private:
  DiskInode widened(const CompactInode& inode) const {
    return {.mode = inode.mode,
            .size = inode.size,
            .first_block = inode.first_block,
            .uid = inode.uid,
            .gid = inode.gid,
            .seconds = static_cast<std::int64_t>(superblock_.build_seconds),
            .nanoseconds = superblock_.build_nanoseconds};
  }

  Node node_at(std::uint64_t number) const {
    const auto position = superblock_.first_inode_block * kBlock + number * kSlot;
    const auto start = read<CompactInode>(image_, position);
    if ((start.format & ~(kExtendedInode | kHasTail)) != 0) throw RequestError{"the base is compressed"};
    const bool is_extended = (start.format & kExtendedInode) != 0;
    const auto inode = is_extended ? read<DiskInode>(image_, position) : widened(start);
    const auto attribute_bytes = start.attribute_count == 0 ? 0U : 8 + 4U * start.attribute_count;
    return {.attributes = {inode.mode, inode.uid, inode.gid, inode.seconds, inode.nanoseconds},
            .offset = inode.first_block * kBlock,
            .size = inode.size,
            .file = image_,
            .tail_size = (start.format & kHasTail) == 0 ? 0 : static_cast<std::uint32_t>(inode.size % kBlock),
            .tail_offset = position + (is_extended ? sizeof inode : sizeof start) + attribute_bytes};
  }

  void add(std::uint64_t number, const std::string& path) {
    const auto node = node_at(number);
    if (node.is(S_IFDIR)) {
      tree_.add(path, node.attributes);
      const auto listing = read_all(tree_.open(node), kMaxListing, "a folder");
      for (std::size_t at = 0; at < listing.size(); at += kBlock)
        queue(std::string_view{listing}.substr(at, kBlock), path);
    } else if (const auto [first, is_new] = first_names_.try_emplace(number, path); !is_new) {
      tree_.add_hard_link(path, first->second);
    } else if (node.is(S_IFLNK)) {
      tree_.add(path, node.attributes, node.size, tree_.open(node));
    } else {
      tree_.add(path, node.attributes) = node;
    }
  }

  void queue(std::string_view block, const std::string& folder) {
    const auto entry = [&](std::size_t index) {
      return decode<DiskEntry>(block.substr(index * sizeof(DiskEntry), sizeof(DiskEntry)));
    };
    const auto count = entry(0).name_offset / sizeof(DiskEntry);
    for (std::size_t i = 0; i < count; ++i) {
      auto name = block.substr(0, i + 1 < count ? entry(i + 1).name_offset : block.size()).substr(entry(i).name_offset);
      name = name.substr(0, name.find('\0'));
      if (name != "." && name != ".." && !name.empty())
        waiting_.emplace_back(std::uint64_t{entry(i).inode}, concat(folder, '/', name));
    }
  }

  Tree& tree_;
  int image_;
  Superblock superblock_;
  std::vector<std::pair<std::uint64_t, std::string>> waiting_;
  std::map<std::uint64_t, std::string> first_names_;
};

}  // namespace

void add_erofs(Tree& tree, int image) { Reader{tree, image}.add_all(); }

}  // namespace thaw::images
