#include "sandbox/exec/copy.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>

#include "base/io.h"
#include "base/random_name.h"
#include "base/timeline.h"
#include "base/units.h"

namespace thaw {
namespace {

// Removes the file, unless it has been given its own name by then.
struct TempName {
  ~TempName() { ::unlinkat(folder, name.c_str(), 0); }
  int folder;
  std::string name = ".thaw-" + random_name();
};

// What is wrong with a name is the fault of whoever chose it.
[[noreturn]] void throw_path_error(int error, const std::string& operation) {
  constexpr std::array kOfTheName{ENOENT, EEXIST, ENOTDIR, EISDIR, ELOOP, ENAMETOOLONG, EINVAL, EILSEQ, EACCES};
  if (std::ranges::count(kOfTheName, error) != 0) throw FileError{error, operation};
  throw_system_error(error, operation);
}

void set_time(int folder, const std::string& name, const exec::Entry& entry) {
  if (!entry.modified_ns) return;
  const std::array times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, to_timespec(*entry.modified_ns)};
  ::utimensat(folder, name.c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
}

}  // namespace

bool stays_within(std::string_view path) {
  const auto framed = concat('/', path, '/');
  const auto has = [&](auto part) { return framed.find(part) != std::string::npos; };
  return !has('\0') && !has("//") && !has("/./") && !has("/../");
}

Destination::Destination(std::string path) : path_{std::move(path)} {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) throw_path_error(error.value(), concat("cannot make the folder ", quote(path_)));
  root_ = open_file(path_, O_PATH | O_DIRECTORY);
  require(::access(path_.c_str(), W_OK | X_OK), "");
}

void Destination::require(long result, const std::string& path) const {
  if (result >= 0) return;
  const int error = errno;
  throw_path_error(error, concat("cannot write ", quote(concat(path_, '/', path))));
}

// One long path asks for thousands.
void Destination::make_folder(int parent, const std::string& name, std::uint32_t mode, const std::string& path) const {
  constexpr std::size_t kMostFolders = 1'000'000;
  if (folders_made_ == kMostFolders)
    throw RequestError{"cannot write ", quote(path_), ": that is over a million folders"};
  if (::mkdirat(parent, name.c_str(), mode) == 0) {
    ++folders_made_;
  } else if (errno != EEXIST) {
    require(-1, path);
  }
}

Destination::Parent Destination::open_parent(const std::string& path) const {
  errno = EINVAL;
  require(stays_within(path) ? 0 : -1, path);
  Parent parent{duplicate(root_.get()), path};
  for (auto slash = parent.name.find('/'); slash != std::string::npos; slash = parent.name.find('/')) {
    const auto step = parent.name.substr(0, slash);
    make_folder(parent.folder.get(), step, 0777, path);
    const int next = ::openat(parent.folder.get(), step.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    require(next, path);
    parent = {UniqueFd{next}, parent.name.substr(slash + 1)};
  }
  return parent;
}

void Destination::add_folder(const exec::Entry& entry) const {
  const auto [folder, name] = open_parent(entry.path);
  make_folder(folder.get(), name, (entry.mode & 0777) | 0700, entry.path);
  set_time(folder.get(), name, entry);
}

void Destination::add_link(const exec::Entry& entry) const {
  const auto [folder, name] = open_parent(entry.path);
  const TempName draft{folder.get()};
  require(::symlinkat(entry.target.c_str(), folder.get(), draft.name.c_str()), entry.path);
  require(::renameat(folder.get(), draft.name.c_str(), folder.get(), name.c_str()), entry.path);
}

bool Destination::add_file(const exec::Entry& entry, const std::function<bool(int)>& fill) const {
  const auto [folder, name] = open_parent(entry.path);
  const TempName draft{folder.get()};
  const UniqueFd file{
      ::openat(folder.get(), draft.name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, (entry.mode & 0777) | 0600)};
  require(file.get(), entry.path);
  if (!fill(file.get())) return false;
  set_time(folder.get(), draft.name, entry);
  require(::renameat(folder.get(), draft.name.c_str(), folder.get(), name.c_str()), entry.path);
  return true;
}

namespace {

namespace fs = std::filesystem;
using Kind = exec::Entry::Kind;

// Small files would otherwise each wait for a round trip.
constexpr std::size_t kWritesUnderWay = 32;
constexpr std::size_t kMaxListing = 256 * kMiB;

std::string target_of(std::string_view from, const std::string& to, bool to_is_folder) {
  const auto trimmed = from.substr(0, from.find_last_not_of('/') + 1);
  const auto name = trimmed.substr(trimmed.rfind('/') + 1);
  const bool has_name = !name.empty() && name != "." && name != "..";
  return has_name && (to_is_folder || to.ends_with('/'))
             ? concat(to.empty() ? "." : to, to.ends_with('/') ? "" : "/", name)
             : to;
}

class CopyIn {
 public:
  explicit CopyIn(const GuestFiles& guest) : guest_{guest} {}

  // Only what the user has named may be a link to follow, or a pipe to read.
  void add(const fs::path& from, const std::string& to, bool is_named) {
    struct stat status{};
    if ((is_named ? ::stat : ::lstat)(from.c_str(), &status) < 0) {
      const int error = errno;
      throw_path_error(error, "cannot read " + quote(from.string()));
    }
    exec::Entry entry{.path = to, .mode = status.st_mode & 0777, .modified_ns = to_nanoseconds(status.st_mtim)};
    if (S_ISDIR(status.st_mode)) {
      entry.kind = Kind::kFolder;
      begin({.path = to, .kind = Kind::kFolder, .mode = entry.mode}).close_input();
      for (const auto& name : list_folder(from)) add(from / name, concat(to, '/', name), false);
      if (from.filename() != ".") begin(entry).close_input();
    } else if (S_ISLNK(status.st_mode)) {
      entry.kind = Kind::kLink;
      entry.target = fs::read_symlink(from);
      begin(entry).close_input();
    } else if (S_ISREG(status.st_mode) || is_named) {
      send(open_file(from, O_RDONLY | (is_named ? 0 : O_NOFOLLOW)), entry);
    }
  }

  void finish(std::size_t leave = 0) {
    for (; under_way_.size() > leave; under_way_.pop_front()) {
      under_way_.front().second->finish(cannot("write", under_way_.front().first));
    }
  }

 private:
  Operation& begin(const exec::Entry& entry) {
    finish(kWritesUnderWay);
    return *under_way_.emplace_back(entry.path, guest_.create(entry)).second;
  }

  void send(const UniqueFd& file, const exec::Entry& entry) {
    auto& operation = begin(entry);
    std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by each read.
    while (const auto count = read_some(file.get(), buffer)) {
      if (!operation.write({buffer.data(), count})) break;
    }
    operation.close_input();
  }

  const GuestFiles& guest_;
  std::deque<std::pair<std::string, std::unique_ptr<Operation>>> under_way_;
};

// All of it first, since a listing that waited for a large file would run into its deadline.
std::deque<exec::Entry> list_tree(const GuestFiles& guest, const std::string& path) {
  std::deque<exec::Entry> entries;
  std::size_t size = 0;
  const bool whole = guest.walk({.path = path}, [&](exec::Entry entry) {
    if (entry.kind == Kind::kUnreadable) throw FileError{EACCES, cannot("read", concat(path, '/', entry.path))};
    size += sizeof entry + entry.path.size() + entry.target.size();
    entries.push_back(std::move(entry));
    return size <= kMaxListing;
  });
  if (!whole) throw RequestError{cannot("copy", path), ": it holds too many files; pack them with tar"};
  if (entries.empty()) throw FileError{EPROTO, cannot("read", path)};
  return entries;
}

bool download(const GuestFiles& guest, const std::string& path, int file, std::uint64_t& room) {
  return guest.read(path, [&](std::string_view data) {
    if (data.size() > room)
      throw RequestError{cannot("copy", path), ": it is more than the sandbox can hold; is it sparse?"};
    room -= data.size();
    write_all(file, data);
    return true;
  });
}

// What the user has named may be a device. A link is replaced, since an earlier copy may have left it.
void copy_file_out(const GuestFiles& guest, const std::string& from, exec::Entry entry, const fs::path& to,
                   std::uint64_t room) {
  if (to == "/dev/stdout") {
    download(guest, from, STDOUT_FILENO, room);
    return;
  }
  std::error_code absent;
  if (fs::is_other(fs::symlink_status(to, absent))) {
    download(guest, from, open_file(to, O_WRONLY).get(), room);
    return;
  }
  const auto real = fs::absolute(to);
  entry.path = real.filename();
  Destination{real.parent_path()}.add_file(entry, [&](int file) { return download(guest, from, file, room); });
}

}  // namespace

void copy_in(const GuestFiles& guest, const std::string& from, const std::string& to) {
  CopyIn upload{guest};
  upload.add(from, target_of(from, to, guest.is_folder(to)), true);
  upload.finish();
}

void copy_out(const GuestFiles& guest, const std::string& from, const std::string& to, std::uint64_t room) {
  if (to.empty()) throw RequestError{"the copy's destination is empty; give a path"};
  auto entries = list_tree(guest, from);
  std::error_code absent;
  const auto target = target_of(from, to, fs::is_directory(to, absent));
  if (entries.front().kind != Kind::kFolder) {
    copy_file_out(guest, from, entries.front(), target, room);
    return;
  }
  // An earlier copy may have left a link of the guest's under this name.
  if (target != to && fs::is_symlink(target, absent)) throw RequestError{quote(target), " is a link; remove it first"};
  const bool is_new = !fs::exists(target, absent);
  const Destination destination{target};
  const auto top = entries.front();
  entries.pop_front();
  if (is_new) fs::permissions(target, static_cast<fs::perms>(~top.mode & 077), fs::perm_options::remove, absent);
  for (const auto& entry : entries) {
    if (entry.kind == Kind::kFolder) destination.add_folder(entry);
    if (entry.kind == Kind::kLink) destination.add_link(entry);
    if (entry.kind != Kind::kFile) continue;
    destination.add_file(entry, [&](int file) { return download(guest, concat(from, '/', entry.path), file, room); });
  }
  for (const auto& entry : entries) {
    if (entry.kind == Kind::kFolder) destination.add_folder(entry);  // Filling it has changed its time.
  }
  if (is_new) set_time(AT_FDCWD, target, top);
}

}  // namespace thaw
