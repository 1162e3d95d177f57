#include "guest/init/files.h"

#include <fcntl.h>
#include <linux/blkpg.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstdio>

#include "base/io.h"
#include "base/units.h"
#include "guest/init/operation.h"
#include "guest/init/system.h"

namespace thaw::init {
namespace {

using Kind = exec::Entry::Kind;

UniqueFd open_regular(const std::string& path, int flags, mode_t mode = 0) {
  auto file = open_file(path, flags | O_NONBLOCK | O_NOCTTY, mode);
  const auto status = stat_of(file.get());
  if (!S_ISREG(status.st_mode))
    throw std::system_error{S_ISDIR(status.st_mode) ? EISDIR : EINVAL, std::generic_category()};
  return file;
}

// One that is read-only, or running, gives way.
UniqueFd create(const std::string& path, mode_t mode) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
    const UniqueFd old{::open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)};
    if (!old && (errno == EACCES || errno == ETXTBSY)) ::unlink(path.c_str());
  }
  return open_regular(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

void make_folder(const exec::Entry& entry) {
  // Its owner has yet to fill it.
  if (::mkdir(entry.path.c_str(), (entry.mode & 0777) | 0700) < 0 && errno != EEXIST) throw_errno("mkdir");
  open_file(entry.path, O_PATH | O_DIRECTORY);
}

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

void make_parents(const std::string& path) {
  for (auto slash = path.find('/', 1); slash != std::string::npos; slash = path.find('/', slash + 1)) {
    ::mkdir(path.substr(0, slash).c_str(), 0755);
  }
}

FileWriter::FileWriter(const exec::WriteFile& request, Replies replies)
    : Operation{replies}, modified_ns_{request.entry.modified_ns} {
  const auto& entry = request.entry;
  const ActingAs user{request.user};
  make_parents(entry.path);
  if (entry.kind == Kind::kFile) {
    file_ = create(entry.path, entry.mode & 0777);
    ::fchmod(file_.get(), entry.mode & 0777);  // One that is another user's keeps its mode.
    return;
  }
  if (entry.kind == Kind::kFolder) {
    make_folder(entry);
  } else {
    ::unlink(entry.path.c_str());
    check(::symlink(entry.target.c_str(), entry.path.c_str()), "symlink");
  }
  finish(exec::Done{});
}

void FileWriter::on_input(std::string_view data) {
  while (!data.empty()) {
    const auto count = ::write(file_.get(), data.data(), data.size());
    if (count <= 0) {
      finish(exec::Done{count < 0 ? errno : EIO});
      return;
    }
    data.remove_prefix(static_cast<std::size_t>(count));
    replies().input_consumed(static_cast<std::size_t>(count));
  }
}

// Closed before the answer, since a file that is open for writing cannot be run.
void FileWriter::on_input_end() {
  if (modified_ns_) {
    const std::array times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, to_timespec(*modified_ns_)};
    ::futimens(file_.get(), times.data());
  }
  file_.reset();
  finish(exec::Done{});
}

FileReader::FileReader(const exec::ReadFile& request, Replies replies) : Operation{replies} {
  const ActingAs user{request.user};
  file_ = open_regular(request.path, O_RDONLY);
}

// A piece for each round, so that everything else goes on meanwhile.
void FileReader::watch(Poller& poller) {
  if (!replies().has_credit()) return;
  std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by the read.
  const auto count = ::read(file_.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    finish(exec::Done{count < 0 ? errno : 0});
    return;
  }
  replies().send_data(exec::Type::kStdout, {buffer.data(), static_cast<std::size_t>(count)});
  poller.go_round_again();
}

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
