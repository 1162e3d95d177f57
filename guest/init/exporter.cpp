#include "guest/init/exporter.h"

#include <fcntl.h>
#include <sys/xattr.h>

#include <csignal>

#include "base/io.h"
#include "guest/init/walker.h"

namespace thaw::init {
namespace {

using ChangeKind = exec::Change::Kind;

constexpr auto kOurOwn = std::to_array<std::string_view>({"/etc/hostname", "/etc/hosts", "/run/thaw"});

// Whether it hides the image's folder of its name, or stands for one that had another.
bool is_replaced(const TreeWalk::Item& item) {
  const UniqueFd folder{check(::openat(item.parent, item.name, O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open")};
  char opaque = 0;
  ::fgetxattr(folder.get(), "trusted.overlay.opaque", &opaque, 1);
  return opaque == 'y' || ::fgetxattr(folder.get(), "trusted.overlay.redirect", nullptr, 0) > 0;
}

}  // namespace

Exporter::Exporter(int layer, Replies replies) : Operation{replies} {
  ::kill(-1, SIGKILL);
  if (!walk_.enter(layer, "upper", 0, "/")) throw_errno("opening the writable layer");
}

void Exporter::add(const TreeWalk::Item& item) {
  if (std::ranges::count(kOurOwn, item.path) != 0) return;
  struct stat status{};
  check(::fstatat(item.parent, item.name, &status, AT_SYMLINK_NOFOLLOW), "stat");
  exec::Change change{.status = status_of(item, status)};
  if (S_ISCHR(status.st_mode) && status.st_rdev == 0) {
    change.kind = ChangeKind::kRemove;
  } else if (S_ISDIR(status.st_mode)) {
    if (is_replaced(item)) change.kind = ChangeKind::kReplace;
    // Only the overlay knows all that a replaced folder holds.
    const bool is_open =
        walk_.enter(change.kind == ChangeKind::kPut ? item : TreeWalk::Item{AT_FDCWD, item.path.c_str(), item.path});
    if (!is_open) throw_errno("opening a folder");
  } else if (status.st_nlink > 1 && !first_names_.try_emplace({status.st_dev, status.st_ino}, item.path).second) {
    change.kind = ChangeKind::kHardLink;
    change.status.target = first_names_.at({status.st_dev, status.st_ino});
  } else if (S_ISREG(status.st_mode)) {
    file_.reset(check(::openat(item.parent, item.name, O_RDONLY | O_CLOEXEC), "open"));
    file_left_ = change.status.size;
  }
  unsent_.push(encode(encode(change)));
}

void Exporter::add_contents() {
  std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by the read.
  const auto count = read_some(file_.get(), std::span{buffer}.first(std::min(file_left_, buffer.size())));
  if (count == 0) throw_system_error(EIO, "a file has shrunk");
  unsent_.push({buffer.data(), count});
  file_left_ -= count;
}

void Exporter::watch(Poller& poller) {
  if (!replies().has_credit()) return;
  try {
    while (unsent_.size() < exec::kMaxData) {
      if (file_left_ > 0) {
        add_contents();
      } else if (const auto item = walk_.next()) {
        add(*item);
      } else {
        break;
      }
    }
  } catch (const std::system_error& error) {
    return finish(exec::Done{error.code().value()});
  }
  if (unsent_.empty()) return finish(exec::Done{});
  const auto part = unsent_.view().substr(0, exec::kMaxData);
  replies().send_data(exec::Type::kStdout, part);
  unsent_.pop(part.size());
  poller.go_round_again();
}

}  // namespace thaw::init
