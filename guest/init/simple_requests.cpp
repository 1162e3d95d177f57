#include "guest/init/simple_requests.h"

#include <fcntl.h>
#include <linux/blkpg.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstdio>

#include "base/io.h"
#include "base/units.h"
#include "guest/init/file_transfer.h"
#include "guest/init/operation.h"
#include "guest/init/system.h"

namespace thaw::init {
namespace {

constexpr unsigned long kReadAheadSectors = 2 * kKiB;

// Returns the device. The kernel's EROFS cannot start in the middle of one.
std::string add_partition(std::uint64_t offset, std::uint64_t size) {
  const auto disk = open_file(System::spare_disk(), O_RDONLY);
  blkpg_partition partition{.start = static_cast<long long>(offset), .length = static_cast<long long>(size), .pno = 1};
  const auto device = [&] { return concat(System::spare_disk(), partition.pno); };
  while (::access(device().c_str(), F_OK) == 0) ++partition.pno;
  const blkpg_ioctl_arg order{.op = BLKPG_ADD_PARTITION, .datalen = sizeof partition, .data = &partition};
  check(::ioctl(disk.get(), BLKPG, &order), "adding a partition");
  ::ioctl(disk.get(), BLKRASET, kReadAheadSectors);
  return device();
}

// The number that stands this many words after `name` in one of the kernel's tables.
std::uint64_t number_in(const std::vector<std::string>& words, std::string_view name, std::size_t distance = 1) {
  const auto at = static_cast<std::size_t>(std::ranges::find(words, name) - words.begin()) + distance;
  return at < words.size() ? parse_number(words[at]).value_or(0) : 0;
}

}  // namespace

void carry_out(const exec::Rename& request) {
  const ActingAs user{request.user};
  open_file(request.from, O_PATH | O_NOFOLLOW);  // No folder is made for what is not there.
  make_parents(request.to);
  check(std::rename(request.from.c_str(), request.to.c_str()), "rename");
}

void carry_out(const exec::Give& request) {
  check(::lchown(request.path.c_str(), request.owner.uid, request.owner.gid), "chown");
  if (request.mode) check(::chmod(request.path.c_str(), *request.mode & ALLPERMS), "chmod");
}

void carry_out(const exec::Mount& request) {
  const auto inside = request.path + '/';
  {
    const ActingAs user{request.user};
    make_parents(inside);
  }
  make_parents(inside);
  const auto device = add_partition(request.offset, request.size);
  check(::mount(device.c_str(), request.path.c_str(), "erofs", MS_RDONLY | MS_NOSUID | MS_NODEV, nullptr), "mount");
}

exec::Usage measure() {
  const auto memory = split_at(read_file("/proc/meminfo", kMiB), " \n");
  const auto times = split_at(read_file("/proc/stat", kMiB), " \n");
  std::uint64_t busy = 0;  // In hundredths of a second: as a user, nice, in the kernel, and in both kinds of interrupt.
  for (const std::size_t column : {1U, 2U, 3U, 6U, 7U}) busy += number_in(times, "cpu", column);
  struct statvfs disk{};
  check(::statvfs("/", &disk), "statvfs");
  const auto total = number_in(memory, "MemTotal:") * kKiB;
  return {.cpu_us = busy * 10'000,
          .memory_used = total - number_in(memory, "MemAvailable:") * kKiB,
          .memory = total,
          .disk_used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
          .disk = disk.f_blocks * disk.f_frsize};
}

}  // namespace thaw::init
