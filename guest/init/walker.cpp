#include "guest/init/walker.h"

#include <fcntl.h>

#include <climits>

#include "guest/init/acting_as.h"

namespace thaw::init {
namespace {

using Kind = exec::Entry::Kind;

constexpr int kEntriesPerRound = 256;
constexpr std::size_t kLargestEntry = 3 * PATH_MAX;

Kind kind_of(mode_t mode) {
  return S_ISREG(mode) ? Kind::kFile : S_ISDIR(mode) ? Kind::kFolder : S_ISLNK(mode) ? Kind::kLink : Kind::kOther;
}

}  // namespace

Walker::Walker(exec::Walk request, Replies replies) : Operation{replies}, request_{std::move(request)} {
  const ActingAs user{request_.user};
  struct stat status{};
  check(::stat(request_.path.c_str(), &status), "stat");
  device_ = status.st_dev;
  if (!request_.changed_since_ns) add(AT_FDCWD, "", "", status);
  if (S_ISDIR(status.st_mode) && request_.recursive && !enter(AT_FDCWD, request_.path.c_str(), 0, "")) {
    throw_errno("opening a folder");
  }
}

bool Walker::enter(int parent, const char* name, int flags, std::string prefix) {
  const int fd = ::openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
  DIR* folder = fd < 0 ? nullptr : ::fdopendir(fd);
  if (folder == nullptr && fd >= 0) ::close(fd);
  if (folder != nullptr) levels_.push_back({std::unique_ptr<DIR, Close>{folder}, std::move(prefix)});
  return folder != nullptr;
}

void Walker::add(int parent, const char* name, const std::string& path, const struct stat& status) {
  exec::Entry entry{.path = path,
                    .kind = kind_of(status.st_mode),
                    .mode = status.st_mode & 0777,
                    .size = static_cast<std::uint64_t>(status.st_size),
                    .modified_ns = to_nanoseconds(status.st_mtim)};
  if (entry.kind == Kind::kLink) {
    entry.target.resize(PATH_MAX);
    entry.target.resize(
        static_cast<std::size_t>(std::max(0L, ::readlinkat(parent, name, entry.target.data(), PATH_MAX))));
  }
  found_ += encode(entry);
}

void Walker::visit(int parent, const char* name, const std::string& path) {
  struct stat status{};
  const bool seen = ::fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
  if (!seen && errno == ENOENT) return;
  const bool is_folder = S_ISDIR(status.st_mode);
  const auto go_in = [&] { return path.size() < PATH_MAX && enter(parent, name, O_NOFOLLOW, path + '/'); };
  if (const auto since = request_.changed_since_ns) {
    if (S_ISREG(status.st_mode) && to_nanoseconds(status.st_ctim) >= *since) add(parent, name, path, status);
    if (is_folder && name[0] != '.' && status.st_dev == device_) go_in();
  } else if (!seen || (is_folder && !go_in())) {
    found_ += encode(exec::Entry{.path = path, .kind = Kind::kUnreadable});
  } else {
    add(parent, name, path, status);
  }
}

void Walker::watch(Poller& poller) {
  if (!replies().has_credit()) return;
  const ActingAs user{request_.user};
  for (int i = 0; i < kEntriesPerRound && !levels_.empty() && found_.size() < exec::kMaxData - kLargestEntry; ++i) {
    DIR* folder = levels_.back().folder.get();
    const auto* next = ::readdir(folder);  // NOLINT(concurrency-mt-unsafe): there is one thread.
    if (next == nullptr) {
      levels_.pop_back();
    } else if (const std::string_view name = next->d_name; name != "." && name != "..") {
      visit(::dirfd(folder), next->d_name, concat(levels_.back().prefix, name));
    }
  }
  if (!found_.empty()) replies().send_data(exec::Type::kStdout, std::exchange(found_, {}));
  if (levels_.empty()) {
    finish(exec::Done{});
  } else {
    poller.go_round_again();
  }
}

}  // namespace thaw::init
