#include "sandbox/vm/scratch_disk.h"

#include <unistd.h>

#include "base/child_process.h"
#include "base/error.h"
#include "base/io.h"
#include "base/units.h"

namespace thaw {
namespace {

std::string find_formatter() {
  for (const char* path : {"/usr/sbin/mke2fs", "/sbin/mke2fs", "/usr/bin/mke2fs", "/usr/local/sbin/mke2fs"}) {
    if (::access(path, X_OK) == 0) return path;
  }
  throw BadInput{"a --disk above half of --memory needs mke2fs; install e2fsprogs"};
}

}  // namespace

// The inodes take 1/32, and the kernel holds back 1/50, up to 16 MiB.
std::uint64_t scratch_disk_bytes(std::uint64_t disk_bytes) {
  return round_up(disk_bytes + disk_bytes / 30 + std::min(disk_bytes / 45, 16 * kMiB) + kMiB, kMiB);
}

UniqueFd format_scratch_image(std::uint64_t disk_bytes) {
  const auto size = scratch_disk_bytes(disk_bytes);
  auto image = memory_file();
  check(::ftruncate(image.get(), static_cast<off_t>(size)), "sizing the scratch disk");
  // It needs no journal and no second superblock, since a guest never outlives a crash.
  const ChildProcess formatter{find_formatter(),
                               {{"-qF"},
                                {"-text4"},
                                {"-b4096"},
                                {"-I256"},
                                {"-i8192"},
                                {"-m0"},
                                {"-O^has_journal,^resize_inode,sparse_super2"},
                                {"-Elazy_itable_init=1,num_backup_sb=0"},
                                {"/proc/self/fd/", image.get()}}};
  if (formatter.failed())
    throw std::runtime_error{"cannot format the scratch disk: mke2fs " + formatter.describe_end()};
  return image;
}

}  // namespace thaw
