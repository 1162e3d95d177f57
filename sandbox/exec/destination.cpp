#include "sandbox/exec/destination.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "base/io.h"
#include "base/random_name.h"
#include "base/timeline.h"

namespace thaw {
namespace {

// Removes the draft, unless it has been given its name by then.
struct Draft {
  ~Draft() { ::unlinkat(folder, name.c_str(), 0); }
  int folder;
  std::string name = ".thaw-" + random_name();
};

}  // namespace

bool stays_within(std::string_view path) {
  const auto framed = concat('/', path, '/');
  const auto has = [&](auto part) { return framed.find(part) != std::string::npos; };
  return !has('\0') && !has("//") && !has("/./") && !has("/../");
}

Destination::Destination(std::string path) : path_{std::move(path)} {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) throw std::system_error{error, concat("cannot make the folder ", quote(path_))};
  root_ = open_file(path_, O_PATH | O_DIRECTORY);
  require(::access(path_.c_str(), W_OK | X_OK), "");
}

void Destination::require(long result, const std::string& path) const {
  if (result >= 0) return;
  const int error = errno;
  throw std::system_error{error, std::generic_category(), concat("cannot write ", quote(concat(path_, '/', path)))};
}

Destination::Spot Destination::reach(const std::string& path) const {
  errno = EINVAL;
  require(stays_within(path) ? 0 : -1, path);
  Spot spot{duplicate(root_.get()), path};
  for (auto slash = spot.name.find('/'); slash != std::string::npos; slash = spot.name.find('/')) {
    const auto step = spot.name.substr(0, slash);
    if (::mkdirat(spot.folder.get(), step.c_str(), 0777) < 0 && errno != EEXIST) require(-1, path);
    const int next = ::openat(spot.folder.get(), step.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    require(next, path);
    spot = {UniqueFd{next}, spot.name.substr(slash + 1)};
  }
  return spot;
}

void Destination::add_folder(const exec::Entry& entry) const {
  const auto [folder, name] = reach(entry.path);
  if (::mkdirat(folder.get(), name.c_str(), (entry.mode & 0777) | 0700) < 0 && errno != EEXIST) require(-1, entry.path);
}

void Destination::add_link(const exec::Entry& entry) const {
  const auto [folder, name] = reach(entry.path);
  const Draft draft{folder.get()};
  require(::symlinkat(entry.target.c_str(), folder.get(), draft.name.c_str()), entry.path);
  require(::renameat(folder.get(), draft.name.c_str(), folder.get(), name.c_str()), entry.path);
}

bool Destination::add_file(const exec::Entry& entry, const std::function<bool(int)>& fill) const {
  const auto [folder, name] = reach(entry.path);
  const Draft draft{folder.get()};
  const UniqueFd file{
      ::openat(folder.get(), draft.name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, (entry.mode & 0777) | 0600)};
  require(file.get(), entry.path);
  if (!fill(file.get())) return false;
  if (entry.modified_ns) {
    const std::array times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, to_timespec(*entry.modified_ns)};
    ::futimens(file.get(), times.data());
  }
  require(::renameat(folder.get(), draft.name.c_str(), folder.get(), name.c_str()), entry.path);
  return true;
}

}  // namespace thaw
