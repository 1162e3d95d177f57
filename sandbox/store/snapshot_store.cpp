#include "sandbox/store/snapshot_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/io.h"
#include "base/timeline.h"
#include "sandbox/store/stored_files.h"
#include "sandbox/store/sums.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxName = 100;
constexpr std::string_view kImagePrefix = "image-";

const char* kind_name(SnapshotKind kind) { return kind == SnapshotKind::kSaved ? "saved" : "paused"; }

bool is_name(std::string_view name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  return !name.empty() && name.size() <= kMaxName && name.find_first_not_of(kLetters) == std::string_view::npos &&
         !name.starts_with('.') && !name.starts_with('-');
}

// The stored folder's own name, or nothing. What this returns gets removed.
std::string target_of(const std::string& link) {
  auto target = name_linked_to(link);
  return is_name(target) ? target : "";
}

bool try_link(int file, const std::string& path) {
  return ::linkat(AT_FDCWD, concat("/proc/self/fd/", file).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

bool is_whole_working_set(int file) {
  try {
    read_sealed(file, kAnyWorkingSet);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

Manifest for_saving(Manifest manifest) {
  manifest.created = unix_time();
  manifest.expiry = {};
  manifest.lived = {};
  give_up_ports(manifest);
  return manifest;
}

std::string mount_file_name(std::size_t index) { return concat("mount-", index); }

std::string cannot_resume(const std::string& name) { return "cannot go on from the sandbox " + quote(name); }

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

SnapshotStore::SnapshotStore(const Locations& locations) : installation_{locations} {
  for (const char* name : {"stored", kind_name(SnapshotKind::kSaved), kind_name(SnapshotKind::kPaused)}) {
    require_private(installation_.home(), name);
  }
}

SnapshotStore::Draft::Draft(const SnapshotStore& store, SnapshotKind kind, const std::string& name)
    : store_{store},
      link_{store.link_of(kind, name)},
      lock_{lock_file(store.folder() + ".lock", Lock::kShared)},
      folder_{store.folder() + '/'} {
  store.installation_.make_state_folder(kind_name(kind));
}

UniqueFd SnapshotStore::Draft::make(const char* name) {
  return begin_file(concat(folder_.path(), '/', made_.emplace_back(name)));
}

// The image and the mounts are checked by their digests in the manifest, and the working set, which may be left out,
// by its envelope.
void SnapshotStore::Draft::complete(const Snapshot& snapshot) {
  Sums sums;
  for (const auto& [name, member] : Snapshot::kParts) {
    const int file = (snapshot.*member).get();
    const auto path = concat(folder_.path(), '/', name);
    const bool is_own = std::ranges::count(made_, name) != 0, is_image = member == &Snapshot::image;
    if (is_own) {
      finish_file(file, path);
    } else if (file >= 0 && !try_link(file, path)) {
      is_image ? store_.pin_image(snapshot, path) : copy_sparse(file, path);
    }
    if (is_image || member == &Snapshot::working_set) continue;
    const auto noted = is_own ? std::nullopt : noted_sum(store_.installation_.home(), name, file);
    sums[name] = noted ? *noted : sum_of(file);
  }
  for (std::size_t i = 0; i < snapshot.mounts.size(); ++i) {
    const auto path = concat(folder_.path(), '/', mount_file_name(i));
    const int file = snapshot.mounts[i].get();
    try_link(file, path) ? finish_file(file, path) : copy_sparse(file, path);
  }
  write_sums(folder_.path(), sums);
}

// All that the link leads to is on the disk before the link is, and the link before the old folder goes.
void SnapshotStore::Draft::commit(const Snapshot& snapshot) {
  complete(snapshot);
  const auto target = fs::path{folder_.path()}.filename().string(), replaced = target_of(link_);
  const auto new_link = folder_.path() + "/link", stored = store_.folder();
  check(::symlink(("../stored/" + target).c_str(), new_link.c_str()), "cannot write ", quote(new_link));
  for (const auto& path : {folder_.path(), stored, store_.installation_.home()}) flush_folder(path);
  check(::rename(new_link.c_str(), link_.c_str()), "cannot write ", quote(link_));
  folder_.keep();
  flush_folder(fs::path{link_}.parent_path());
  std::error_code left_for_the_collector;
  if (!replaced.empty()) fs::remove_all(concat(stored, '/', replaced), left_for_the_collector);
}

std::string SnapshotStore::shared_image(std::string digest) const {
  std::ranges::replace_if(digest, [](char c) { return !is_name({&c, 1}); }, '-');
  return concat(installation_.home(), "/stored/", kImagePrefix, digest);
}

// An image on another file system, or another user's, is copied once for all who need it.
void SnapshotStore::pin_image(const Snapshot& snapshot, const std::string& path) const {
  const auto shared = shared_image(read_manifest(snapshot.manifest.get()).image_digest);
  if (::link(shared.c_str(), path.c_str()) == 0) return;
  copy_sparse(snapshot.image.get(), path);
  std::error_code another_was_faster;
  fs::create_hard_link(path, shared, another_was_faster);
}

void SnapshotStore::distrust_image(int file, const std::string& digest) const {
  if (const auto shared = shared_image(digest); leads_to(shared, file)) ::unlink(shared.c_str());
}

std::string SnapshotStore::link_of(SnapshotKind kind, const std::string& name) const {
  if (!is_name(name)) {
    throw BadInput{quote(name), " cannot name a sandbox; use up to ", kMaxName, " letters, digits, '_', '.' and '-'"};
  }
  return concat(installation_.home(), '/', kind_name(kind), '/', name);
}

std::vector<std::string> SnapshotStore::names(SnapshotKind kind) const {
  auto found = list_folder(concat(installation_.home(), '/', kind_name(kind)));
  std::erase_if(found, [](const std::string& name) { return !is_name(name); });
  return found;
}

bool SnapshotStore::has(SnapshotKind kind, const std::string& name) const {
  std::error_code absent;
  return is_name(name) && fs::exists(fs::symlink_status(link_of(kind, name), absent));
}

Snapshot SnapshotStore::open(SnapshotKind kind, const std::string& name) const {
  const auto link = link_of(kind, name);
  while (true) {
    if (!has(kind, name)) throw BadInput{"there is no ", kind_name(kind), " sandbox ", quote(name), "; see thaw ls"};
    const auto target = target_of(link);
    Snapshot snapshot;
    std::string fault;
    for (const auto& [part, member] : Snapshot::kParts) {
      snapshot.*member = open_within(AT_FDCWD, concat(link, '/', part));
      if (!(snapshot.*member) && member != &Snapshot::working_set) fault = concat(part, ": ", describe_errno(errno));
    }
    while (auto file = open_within(AT_FDCWD, concat(link, '/', mount_file_name(snapshot.mounts.size())))) {
      snapshot.mounts.push_back(std::move(file));
    }
    if (target_of(link) != target) continue;  // It was saved anew meanwhile.
    if (!fault.empty()) throw BadInput{"cannot open the sandbox ", quote(name), ": its ", fault};
    // It only speeds up a restore, so damage to it must not cost the sandbox.
    if (snapshot.working_set && !is_whole_working_set(snapshot.working_set.get())) snapshot.working_set.reset();
    return snapshot;
  }
}

bool SnapshotStore::remove(SnapshotKind kind, const std::string& name) const {
  if (!has(kind, name)) return false;
  const auto link = link_of(kind, name), target = target_of(link);
  remove_tree(link);
  flush_folder(fs::path{link}.parent_path());
  if (!target.empty()) remove_tree(concat(folder(), '/', target));
  return true;
}

std::uint64_t SnapshotStore::collect_garbage() const {
  const auto lock = lock_file(folder() + ".lock", Lock::kExclusive);
  std::set<std::string> needed;
  for (const auto kind : {SnapshotKind::kSaved, SnapshotKind::kPaused}) {
    for (const auto& name : names(kind)) needed.insert(target_of(link_of(kind, name)));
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
