#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "sandbox/images/packer/tree.h"

// The structures of the kernel's fs/erofs/erofs_fs.h, as far as an uncompressed file system has them.
namespace thaw::images {

constexpr std::uint8_t kBlockBits = 12;
constexpr std::uint64_t kBlock = 1 << kBlockBits;
constexpr std::uint64_t kSuperblockPosition = 1024;
constexpr std::uint64_t kSlot = 32;  // An inode's number is its position in these.

struct Superblock {
  std::uint32_t magic = 0xe0f5e1e2, checksum = 0, compatible_features = 0;
  std::uint8_t block_bits = kBlockBits, extra_slots = 0;
  std::uint16_t root = 0;
  std::uint64_t inodes = 0, build_seconds = 0;
  std::uint32_t build_nanoseconds = 0, blocks = 0, first_inode_block = 0;
  std::array<char, 84> unused{};
};
static_assert(sizeof(Superblock) == 128);

constexpr std::uint16_t kExtendedInode = 1, kHasTail = 2 << 1;
struct DiskInode {
  std::uint16_t format = 0, attribute_count = 0, mode = 0, reserved = 0;
  std::uint64_t size = 0;
  std::uint32_t first_block = 0, serial = 0, uid = 0, gid = 0;
  std::int64_t seconds = 0;
  std::uint32_t nanoseconds = 0, links = 0;
  std::array<char, 16> unused{};
};
static_assert(sizeof(DiskInode) == 64);

// Has the superblock's time.
struct CompactInode {
  std::uint16_t format = 0, attribute_count = 0, mode = 0, links = 0;
  std::uint32_t size = 0, reserved = 0, first_block = 0, serial = 0;
  std::uint16_t uid = 0, gid = 0;
  std::uint32_t unused = 0;
};
static_assert(sizeof(CompactInode) == kSlot);

struct [[gnu::packed]] DiskEntry {
  std::uint64_t inode;
  std::uint16_t name_offset;
  std::uint8_t type, reserved;
};

// A tree, laid out as an uncompressed EROFS file system. The same tree gives the same bytes, on any host.
//
// mkfs.erofs 1.5 reads only a real folder, which would take root to fill, and would put an image's links on the host.
// Devices and sockets are left out: the guest has its own, and its overlay would take some of them for whiteouts.
class Erofs {
 public:
  explicit Erofs(const Tree& tree);

  std::uint64_t size() const;  // Whole blocks.
  void write(const Sink& sink) const;

 private:
  struct Inode {
    const Node* node = nullptr;
    const Node* parent = nullptr;
    std::uint32_t links = 0;
    std::uint64_t size = 0;
    std::uint64_t tail = 0;  // How much of the contents' end follows the inode itself.
    std::uint64_t position = 0, data_position = 0;
  };
  class Output;

  void gather();
  void place();
  std::string listing(const Inode& folder) const;
  void write_contents(Output& output, const Inode& inode, std::uint64_t from, std::uint64_t size) const;

  const Tree& tree_;
  std::vector<Inode> inodes_;
  std::unordered_map<const Node*, std::size_t> indexes_;
  std::uint64_t size_ = 0;
};

// Adds the files of a stored image, whose contents stay where they are. Extended attributes are left out.
// Throws RequestError.
void add_erofs(Tree& tree, int image);

}  // namespace thaw::images
