#include "guest/init/walker.h"

#include <fcntl.h>

#include <climits>
#include <ranges>

#include "guest/init/acting_as.h"

namespace thaw::init {
namespace {

using Kind = exec::Entry::Kind;

constexpr std::size_t kLargestEntry = 3 * PATH_MAX;

Kind kind_of(mode_t mode) {
  return S_ISREG(mode) ? Kind::kFile : S_ISDIR(mode) ? Kind::kFolder : S_ISLNK(mode) ? Kind::kLink : Kind::kOther;
}

}  // namespace

void TreeOperation::watch(Poller& poller) {
  if (!replies().has_credit()) return;
  const ActingAs user{user_};
  for (int i = 0; i < TreeWalk::kNamesPerRound && found_.size() < exec::kMaxData - kLargestEntry; ++i) {
    const auto item = walk_.next();
    if (!item) break;
    visit(*item);
  }
  if (!found_.empty()) replies().send_data(exec::Type::kStdout, std::exchange(found_, {}));
  if (walk_.depth() == 0) {
    finish(exec::Done{conclude()});
  } else {
    poller.go_round_again();
  }
}

Walker::Walker(const exec::Walk& request, Replies replies)
    : TreeOperation{request.user, replies}, changed_since_ns_{request.changed_since_ns} {
  const ActingAs user{request.user};
  struct stat status{};
  check(::stat(request.path.c_str(), &status), "stat");
  device_ = status.st_dev;
  if (!changed_since_ns_) add({AT_FDCWD, "", ""}, status);
  if (S_ISDIR(status.st_mode) && request.recursive && !walk_.enter(AT_FDCWD, request.path.c_str(), 0, "")) {
    throw_errno("opening a folder");
  }
}

void Walker::add(const TreeWalk::Item& item, const struct stat& status) {
  found_ += encode(exec::Entry{.path = item.path,
                               .kind = kind_of(status.st_mode),
                               .mode = status.st_mode & 0777,
                               .size = static_cast<std::uint64_t>(status.st_size),
                               .modified_ns = to_nanoseconds(status.st_mtim),
                               .target = S_ISLNK(status.st_mode) ? link_target(item.parent, item.name) : ""});
}

void Walker::visit(const TreeWalk::Item& item) {
  struct stat status{};
  const bool seen = ::fstatat(item.parent, item.name, &status, AT_SYMLINK_NOFOLLOW) == 0;
  if (!seen && errno == ENOENT) return;
  const bool is_folder = S_ISDIR(status.st_mode);
  if (const auto since = changed_since_ns_) {
    if (S_ISREG(status.st_mode) && to_nanoseconds(status.st_ctim) >= *since) add(item, status);
    if (is_folder && item.name[0] != '.' && status.st_dev == device_) walk_.enter(item);
  } else if (!seen || (is_folder && !walk_.enter(item))) {
    found_ += encode(exec::Entry{.path = item.path, .kind = Kind::kUnreadable});
  } else {
    add(item, status);
  }
}

exec::FileStatus status_of(const TreeWalk::Item& item, const struct stat& status) {
  const bool is_link = S_ISLNK(status.st_mode);
  auto followed = status;
  if (is_link) ::fstatat(item.parent, item.name, &followed, 0);
  return {.path = item.path,
          .mode = status.st_mode,
          .uid = status.st_uid,
          .gid = status.st_gid,
          .size = static_cast<std::uint64_t>(status.st_size),
          .modified_ns = to_nanoseconds(status.st_mtim),
          .target = is_link ? link_target(item.parent, item.name) : "",
          .leads_to_folder = S_ISDIR(followed.st_mode)};
}

Inspector::Inspector(const exec::Inspect& request, Replies replies)
    : TreeOperation{request.user, replies}, depth_{request.depth} {
  const ActingAs user{request.user};
  const char* path = request.path.c_str();
  if (depth_ == 0) {
    struct stat status{};
    check(::lstat(path, &status), "lstat");
    found_ = encode(status_of({AT_FDCWD, path, ""}, status));
  } else if (!walk_.enter(AT_FDCWD, path, 0, "")) {
    throw_errno("opening a folder");
  }
}

void Inspector::visit(const TreeWalk::Item& item) {
  struct stat status{};
  if (::fstatat(item.parent, item.name, &status, AT_SYMLINK_NOFOLLOW) < 0) return;
  found_ += encode(status_of(item, status));
  if (S_ISDIR(status.st_mode) && walk_.depth() < depth_) walk_.enter(item);
}

Remover::Remover(const exec::Remove& request, Replies replies) : TreeOperation{request.user, replies} {
  const ActingAs user{request.user};
  Remover::visit({AT_FDCWD, request.path.c_str(), request.path});
}

// A folder that its user may not unlink from may still be one to empty, as `rm -r` finds too.
void Remover::visit(const TreeWalk::Item& item) {
  if (::unlinkat(item.parent, item.name, 0) == 0) return;
  const int refusal = errno;
  if (walk_.enter(item) || refusal == EISDIR) {
    folders_.push_back(item.path);
  } else if (error_ == 0) {
    error_ = refusal;
  }
}

int Remover::conclude() {
  for (const auto& folder : std::views::reverse(folders_)) {
    if (::rmdir(folder.c_str()) < 0 && error_ == 0) error_ = errno;
  }
  return error_;
}

}  // namespace thaw::init
