#include "sandbox/store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/io.h"
#include "base/units.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxName = 100;
constexpr std::string_view kImagePrefix = "image-";

const char* shelf_name(Shelf shelf) { return shelf == Shelf::kSaved ? "saved" : "paused"; }

bool is_name(std::string_view name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  return !name.empty() && name.size() <= kMaxName && name.find_first_not_of(kLetters) == std::string_view::npos &&
         !name.starts_with('.') && !name.starts_with('-');
}

// The stored folder's own name, or nothing.
std::string target_of(const std::string& link) {
  std::error_code absent;
  return fs::read_symlink(link, absent).filename();
}

void flush_folder(const std::string& path) { ::fsync(open_file(path, O_RDONLY | O_DIRECTORY).get()); }

bool try_link(int file, const std::string& path) {
  return ::linkat(AT_FDCWD, concat("/proc/self/fd/", file).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

// Holes stay holes.
void copy_file(int from, const std::string& path) {
  const auto to = open_file(path, O_WRONLY | O_CREAT | O_EXCL, 0400);
  const auto size = file_size(from);
  check(::ftruncate(to.get(), static_cast<off_t>(size)), "cannot write ", quote(path));
  std::vector<std::byte> buffer(256 * kKiB);
  for (off_t at = 0; (at = ::lseek(from, at, SEEK_DATA)) >= 0;) {
    const auto offset = static_cast<std::uint64_t>(at);
    const auto part = std::span{buffer}.first(std::min<std::uint64_t>(buffer.size(), size - offset));
    read_at(from, part, offset);
    write_at(to.get(), part, offset);
    at += static_cast<off_t>(part.size());
  }
  if (errno != ENXIO) throw_errno("cannot copy to ", quote(path));
  check(::fsync(to.get()), "cannot write ", quote(path));
}

}  // namespace

Manifest for_saving(Manifest manifest) {
  manifest.created = unix_time();
  manifest.expiry = {};
  manifest.lived = {};
  return manifest;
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

Store::Draft::Draft(const Store& store, Shelf shelf, const std::string& name)
    : store_{store},
      link_{store.link_of(shelf, name)},
      lock_{lock_file(store.folder() + ".lock", Lock::kShared)},
      folder_{store.folder() + '/'} {
  store.installation_.make_state_folder(shelf_name(shelf));
}

UniqueFd Store::Draft::make(const char* name) {
  return open_file(concat(folder_.path(), '/', made_.emplace_back(name)), O_RDWR | O_CREAT | O_EXCL, 0400);
}

void Store::Draft::commit(const Likeness& likeness) {
  for (const auto& [name, member] : Likeness::kParts) {
    const auto& file = likeness.*member;
    const auto path = concat(folder_.path(), '/', name);
    if (std::ranges::count(made_, name) != 0) {
      check(::fsync(file.get()), "cannot write ", quote(path));
    } else if (file && !try_link(file.get(), path)) {
      member == &Likeness::image ? store_.pin_image(likeness, path) : copy_file(file.get(), path);
    }
  }
  const auto target = fs::path{folder_.path()}.filename().string(), replaced = target_of(link_);
  const auto new_link = folder_.path() + "/link";
  check(::symlink(("../stored/" + target).c_str(), new_link.c_str()), "cannot write ", quote(new_link));
  flush_folder(folder_.path());
  flush_folder(store_.folder());
  check(::rename(new_link.c_str(), link_.c_str()), "cannot write ", quote(link_));
  folder_.keep();
  flush_folder(fs::path{link_}.parent_path());
  if (!replaced.empty()) remove_tree(concat(store_.folder(), '/', replaced));
}

// An image on another file system, or another user's, is copied once for all who need it.
void Store::pin_image(const Likeness& likeness, const std::string& path) const {
  auto digest = read_manifest(likeness.manifest.get()).image_digest;
  std::ranges::replace_if(digest, [](char c) { return !is_name({&c, 1}); }, '-');
  const auto shared = concat(folder(), '/', kImagePrefix, digest);
  if (::link(shared.c_str(), path.c_str()) == 0) return;
  copy_file(likeness.image.get(), path);
  std::error_code another_was_faster;
  fs::create_hard_link(path, shared, another_was_faster);
}

std::string Store::link_of(Shelf shelf, const std::string& name) const {
  if (!is_name(name)) {
    throw BadInput{quote(name), " cannot name a sandbox; use up to ", kMaxName, " letters, digits, '_', '.' and '-'"};
  }
  return concat(installation_.home(), '/', shelf_name(shelf), '/', name);
}

std::vector<std::string> Store::names(Shelf shelf) const {
  auto found = list_folder(concat(installation_.home(), '/', shelf_name(shelf)));
  std::erase_if(found, [](const std::string& name) { return !is_name(name); });
  return found;
}

bool Store::has(Shelf shelf, const std::string& name) const {
  std::error_code absent;
  return is_name(name) && fs::exists(fs::symlink_status(link_of(shelf, name), absent));
}

Likeness Store::open(Shelf shelf, const std::string& name) const {
  const auto link = link_of(shelf, name);
  while (true) {
    if (!has(shelf, name)) throw BadInput{"there is no ", shelf_name(shelf), " sandbox ", quote(name), "; see thaw ls"};
    const auto target = target_of(link);
    Likeness likeness;
    std::string fault;
    for (const auto& [part, member] : Likeness::kParts) {
      (likeness.*member).reset(::open(concat(link, '/', part).c_str(), O_RDONLY | O_CLOEXEC));
      if (!(likeness.*member) && member != &Likeness::working_set) fault = concat(part, ": ", describe_errno(errno));
    }
    if (target_of(link) != target) continue;  // It was saved anew meanwhile.
    if (!fault.empty()) throw BadInput{"cannot open the sandbox ", quote(name), ": its ", fault};
    return likeness;
  }
}

bool Store::remove(Shelf shelf, const std::string& name) const {
  if (!has(shelf, name)) return false;
  const auto link = link_of(shelf, name), target = target_of(link);
  remove_tree(link);
  if (!target.empty()) remove_tree(concat(folder(), '/', target));
  return true;
}

std::uint64_t Store::collect_garbage() const {
  const auto lock = lock_file(folder() + ".lock", Lock::kExclusive);
  std::set<std::string> needed;
  for (const auto shelf : {Shelf::kSaved, Shelf::kPaused}) {
    for (const auto& name : names(shelf)) needed.insert(target_of(link_of(shelf, name)));
  }
  std::uint64_t freed = 0;
  for (const bool images : {false, true}) {
    for (const auto& name : list_folder(folder())) {
      const auto path = concat(folder(), '/', name);
      if (name.starts_with(kImagePrefix) != images || needed.contains(name)) continue;
      if (!images || fs::hard_link_count(path) == 1) freed += remove_tree(path);
    }
  }
  return freed;
}

}  // namespace thaw
