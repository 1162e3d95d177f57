#include "guest/init/tree_walk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace thaw::init {

bool TreeWalk::enter(int parent, const char* name, int flags, std::string prefix) {
  const int fd = ::openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
  DIR* folder = fd < 0 ? nullptr : ::fdopendir(fd);
  if (folder == nullptr && fd >= 0) ::close(fd);
  if (folder != nullptr) levels_.push_back({std::unique_ptr<DIR, Close>{folder}, std::move(prefix)});
  return folder != nullptr;
}

bool TreeWalk::enter(const Item& folder) {
  errno = ENAMETOOLONG;
  return folder.path.size() < PATH_MAX && enter(folder.parent, folder.name, O_NOFOLLOW, folder.path + '/');
}

std::optional<TreeWalk::Item> TreeWalk::next() {
  while (!levels_.empty()) {
    const auto& [folder, prefix] = levels_.back();
    const auto* entry = ::readdir(folder.get());  // NOLINT(concurrency-mt-unsafe): there is one thread.
    if (entry == nullptr) {
      levels_.pop_back();
    } else if (const std::string_view name = entry->d_name; name != "." && name != "..") {
      return Item{::dirfd(folder.get()), entry->d_name, prefix + entry->d_name};
    }
  }
  return std::nullopt;
}

std::string link_target(int parent, const char* name) {
  std::string target(PATH_MAX, '\0');
  target.resize(static_cast<std::size_t>(std::max(0L, ::readlinkat(parent, name, target.data(), PATH_MAX))));
  return target;
}

}  // namespace thaw::init
