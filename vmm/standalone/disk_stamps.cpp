#include "vmm/standalone/disk_stamps.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/io.h"
#include "base/sealed_file.h"
#include "base/units.h"
#include "vmm/files.h"

namespace thaw {
namespace {

constexpr FileFormat kStampsFormat{.magic = "thawdisk", .name = "list of disks", .version = 1};
constexpr const char* kStampsFile = "disks";

struct DiskStamp {
  Storage::Shape shape;
  std::uint64_t samples = 0;
  // The time of its birth tells a file from a later one that has its number.
  std::uint64_t inode = 0;
  std::int64_t born_ns = 0, modified_ns = 0;

  void fields(auto& codec) { codec(shape, samples, inode, born_ns, modified_ns); }
};

// Partition tables and file systems keep their own checksums and times near the start.
std::uint64_t checksum_of_samples(int file, std::uint64_t size) {
  constexpr std::uint64_t kStart = 256 * kKiB, kSamples = 64;
  std::string bytes;
  const auto add = [&](std::uint64_t offset, std::uint64_t most) {
    const auto before = bytes.size();
    bytes.resize(before + std::min(most, size - offset));
    read_at(file, std::as_writable_bytes(std::span{bytes}).subspan(before), offset);
  };
  add(0, kStart);
  for (std::uint64_t i = 1; i <= kSamples && size > kStart; ++i)
    add(round_down(size / kSamples * i - 1, kPageSize), kPageSize);
  return checksum_of_bytes(bytes);
}

DiskStamp stamp_of(const DiskFile& disk) {
  if (disk.kind == DiskKind::kScratch) return {.shape = {.kind = disk.kind}};
  const auto size = file_size(disk.file.get());
  DiskStamp stamp{.shape = {disk.kind, size}, .samples = checksum_of_samples(disk.file.get(), size)};
  struct statx status{};
  check(::statx(disk.file.get(), "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &status), "cannot read a disk");
  if (!S_ISREG(status.stx_mode)) return stamp;
  const auto in_ns = [](statx_timestamp time) { return to_nanoseconds({time.tv_sec, time.tv_nsec}); };
  stamp.inode = status.stx_ino;
  stamp.born_ns = (status.stx_mask & STATX_BTIME) != 0 ? in_ns(status.stx_btime) : 0;
  stamp.modified_ns = in_ns(status.stx_mtime);
  return stamp;
}

}  // namespace

void write_disk_stamps(const Draft& snapshot, std::span<const DiskFile> disks) {
  std::vector<DiskStamp> stamps;
  for (const auto& disk : disks) {
    if (disk.kind == DiskKind::kWritable) check(::fsync(disk.file.get()), "cannot store a disk");
    stamps.push_back(stamp_of(disk));
  }
  const auto file = snapshot.create(kStampsFile);
  write_sealed(file.get(), kStampsFormat, encode(stamps));
  check(::fsync(file.get()), "cannot store the snapshot");
}

void check_disk_stamps(const MonitorOptions& options, std::span<const DiskFile> disks) {
  const auto path = concat(options.restored_folder, '/', kStampsFile);
  if (::access(path.c_str(), F_OK) < 0) return;  // The first release wrote none.
  const auto stamps =
      read_encoded<std::vector<DiskStamp>>(open_named("--restore", path, O_RDONLY).get(), kStampsFormat);
  for (std::size_t i = 0; i < std::min(stamps.size(), disks.size()); ++i) {
    const auto then = stamps[i], now = stamp_of(disks[i]);
    const bool was_written =
        now.inode == then.inode && now.born_ns == then.born_ns && now.modified_ns != then.modified_ns;
    if (now.shape != then.shape || (now.samples == then.samples && !was_written)) continue;
    throw RequestError{option_for(now.shape.kind), ": ", quote(options.disks[i].file),
                       " is another disk, or has changed since the snapshot; give each clone a copy of it as it was, "
                       "in a new file or made with cp -p"};
  }
}

}  // namespace thaw
