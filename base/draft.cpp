#include "base/draft.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/io.h"

namespace thaw {
namespace {

UniqueFd open_to_lock(const std::string& folder) {
  return UniqueFd{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
}

std::string parent_of(const std::string& path) {
  const auto parent = std::filesystem::path{path}.parent_path();
  return parent.empty() ? "." : parent;
}

void rename_to(const std::string& from, const std::string& target) {
  check(::rename(from.c_str(), target.c_str()), "cannot write ", quote(target));
}

}  // namespace

// A collection may take the folder before it is locked. Where there are no locks, it takes no folder at all.
Draft::Draft(const std::string& prefix) {
  while (!lock_ || !leads_to(path_, lock_.get())) {
    path_ = prefix + "XXXXXX";
    if (::mkdtemp(path_.data()) == nullptr) throw_errno("cannot make the folder ", quote(path_));
    lock_ = open_to_lock(path_);
    if (const int error = errno; !lock_ && error != ENOENT) {
      ::rmdir(path_.c_str());
      throw_system_error(error, "cannot open " + quote(path_));
    }
    retry_interrupted([this] { return ::flock(lock_.get(), LOCK_EX); });
  }
}

Draft::~Draft() {
  std::error_code left_for_a_collection;
  if (!is_kept_) std::filesystem::remove_all(path_, left_for_a_collection);
}

UniqueFd Draft::create(std::string_view name) const { return open_file(path(name), O_RDWR | O_CREAT | O_EXCL); }

void Draft::finish(std::string_view name, int file) const {
  check(::fchmod(file, 0400), "cannot write ", quote(path(name)));
  check(::fsync(file), "cannot write ", quote(path(name)));
}

void Draft::commit_file(std::string_view name, int file, const std::string& target) const {
  finish(name, file);
  rename_to(path(name), target);
  flush_folder(parent_of(target));
}

void Draft::commit_link(const std::string& text, const std::string& target) const {
  check(::symlink(text.c_str(), path("link").c_str()), "cannot write ", quote(target));
  rename_to(path("link"), target);
  flush_folder(parent_of(target));
}

// No rename replaces a folder, so for a moment there is none.
void Draft::commit(const std::string& target) {
  flush_folder(path_);
  const auto old = path_ + ".old";
  if (::rename(target.c_str(), old.c_str()) < 0 && errno != ENOENT) throw_errno("cannot remove ", quote(target));
  rename_to(path_, target);
  keep();
  flush_folder(parent_of(target));
  remove_tree(old);
}

// Some file systems cannot flush a folder, and nobody can flush one that they may only write to.
void flush_folder(const std::string& path) {
  const UniqueFd folder{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  const bool failed = folder ? ::fsync(folder.get()) < 0 && errno != EINVAL : errno != EACCES;
  if (failed) throw_errno("cannot write ", quote(path));
}

void replace_file(const std::string& path, std::string_view contents, Outlasts outlasts) {
  try {
    const Draft draft{parent_of(path) + "/.thaw-"};
    auto file = draft.create("file");
    write_all(file.get(), contents);
    if (outlasts == Outlasts::kPowerCut) check(::fsync(file.get()), "fsync");
    check(::close(file.release()), "close");
    rename_to(draft.path("file"), path);
    if (outlasts == Outlasts::kPowerCut) flush_folder(parent_of(path));
  } catch (const std::system_error& error) {
    throw_system_error(error.code().value(), "cannot write " + quote(path));
  }
}

std::uint64_t remove_tree(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) < 0) return 0;
  std::uint64_t freed =
      S_ISREG(status.st_mode) && status.st_nlink == 1 ? static_cast<std::uint64_t>(status.st_blocks) * 512 : 0;
  if (S_ISDIR(status.st_mode)) {
    for (const auto& name : list_folder(path)) freed += remove_tree(concat(path, '/', name));
  }
  if (::remove(path.c_str()) < 0 && errno != ENOENT) throw_errno("cannot remove ", quote(path));
  return freed;
}

std::uint64_t collect_folder(const std::string& folder, const std::function<bool(const std::string&)>& is_needed) {
  std::uint64_t freed = 0;
  for (const auto& name : list_folder(folder)) {
    if (is_needed(name)) continue;
    const auto path = concat(folder, '/', name);
    const auto subfolder = open_to_lock(path);
    const bool can_go =
        subfolder ? ::flock(subfolder.get(), LOCK_EX | LOCK_NB) == 0 && !is_needed(name) : errno == ENOTDIR;
    if (can_go) freed += remove_tree(path);
  }
  return freed;
}

}  // namespace thaw
