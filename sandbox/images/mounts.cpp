#include "sandbox/images/mounts.h"

#include <sys/stat.h>
#include <xxhash.h>

#include <filesystem>
#include <set>
#include <thread>

#include "base/io.h"
#include "guest/protocol/files.h"
#include "sandbox/exec/guest_files.h"
#include "sandbox/images/import.h"
#include "sandbox/store/cache_dir.h"
#include "sandbox/store/sums.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;

std::string guest_path_of(const Mount& mount, const UserAndDir& where) {
  // Without the dot, a path of slashes alone would keep them all.
  const auto path = fs::path{concat("/.", where.path_of(mount.guest_path), '/')}.lexically_normal().string();
  const auto hides = [&](std::string_view own) { return path.starts_with(own) || own.starts_with(path); };
  if (mount.guest_path.empty() || std::ranges::any_of(std::array{"/dev/", "/proc/", "/sys/", "/run/thaw/"}, hides)) {
    throw RequestError{"`mounts`: ", quote(mount.guest_path), " cannot be mounted on; give a folder such as /data"};
  }
  return path.substr(0, path.size() - 1);
}

void check_folder(const std::string& path) {
  struct stat status{};
  if (path.find('\0') != std::string::npos) throw RequestError{"`mounts`: a path cannot hold a NUL character"};
  if (::stat(path.c_str(), &status) < 0) {
    throw RequestError{"`mounts`: cannot read ", quote(path), ": ", describe_errno(errno), "; check the path"};
  }
  if (!S_ISDIR(status.st_mode))
    throw RequestError{"`mounts`: ", quote(path), " is no folder; `files` copies a file in"};
}

constexpr std::string_view kPackVersion = "v2";
constexpr std::chrono::hours kPackLifetime{24};

// What tells whether a folder has changed, without reading its files: each one's name, identity, size and times.
// As the packer, it follows no link, and enters neither the kernel's own file systems nor the folder `left_out`.
class Fingerprint {
 public:
  Fingerprint(const std::string& folder, FileId left_out) : left_out_{std::move(left_out)} {
    digits_ = examine(folder);
  }

  const std::string& digits() const { return digits_; }

  // A second change within one tick of the file system's clock would not show.
  void wait_for_next_tick() const {
    using namespace std::chrono;
    const nanoseconds tick = newest_change_ns_ % std::nano::den == 0 ? 2s : 20ms;
    const nanoseconds left = nanoseconds{newest_change_ns_} + tick - system_clock::now().time_since_epoch();
    std::this_thread::sleep_for(std::min(tick, left));
  }

 private:
  // The depth is bounded by the length of a path.
  std::string examine(const std::string& path) {
    struct stat status{};
    if (::lstat(path.c_str(), &status) < 0 && errno != ENOENT) throw_errno("`mounts`: cannot read ", quote(path));
    if (!device_) device_ = status.st_dev;
    if (FileId{status.st_dev, status.st_ino} == left_out_) return {};
    if (status.st_dev != device_ && S_ISDIR(status.st_mode) && shows_kernel_state(path)) return {};
    newest_change_ns_ = std::max(newest_change_ns_, to_nanoseconds(status.st_ctim));
    const auto facts =
        encode(status.st_dev, status.st_ino, status.st_mode, status.st_size, status.st_mtim, status.st_ctim);
    return S_ISDIR(status.st_mode) ? examine_entries(path, facts) : facts;
  }

  std::string examine_entries(const std::string& folder, std::string facts) {
    for (const auto& name : list_folder(folder)) facts += encode(name, examine(concat(folder, '/', name)));
    const auto hash = XXH3_128bits(facts.data(), facts.size());
    return concat(hex(hash.high64), hex(hash.low64));
  }

  FileId left_out_;
  std::optional<dev_t> device_;
  std::int64_t newest_change_ns_ = 0;
  std::string digits_;
};

std::string pack_name(const std::string& start, int file, const std::string& digest) {
  return concat(start, file_size(file), '=', digest);
}

std::optional<Asset> find_packed(const CacheDir& cache, const std::string& start) {
  for (const auto& name : list_folder(cache.path())) {
    auto file = name.starts_with(start) ? cache.open(name) : UniqueFd{};
    const auto digest = digest_of_pack(name);
    if (file && name == pack_name(start, file.get(), digest)) return Asset{.file = std::move(file), .digest = digest};
  }
  return std::nullopt;
}

}  // namespace

std::string digest_of_pack(const std::string& name) {
  const auto mark = name.find('=');
  return mark == std::string::npos ? "" : name.substr(mark + 1);
}

Asset packed_folder(const Installation& installation, const std::string& folder, const images::ShowProgress& progress) {
  const CacheDir cache{installation, "mounts"};
  cache.make();
  const auto home = identify(hold_folder(installation.home()).get());
  const auto stem = concat(hex(XXH3_64bits(folder.data(), folder.size())), '-');
  const Fingerprint fingerprint{folder, home};
  if (fingerprint.digits().empty()) throw RequestError{"`mounts`: ", quote(folder), " holds thaw's own state"};
  const auto start = concat(stem, kPackVersion, '-', fingerprint.digits(), '-');
  if (auto found = find_packed(cache, start)) return std::move(*found);

  const auto lock = cache.lock(stem.substr(0, 1));  // By one digit, so that the locks are few and need never go.
  if (auto found = find_packed(cache, start)) return std::move(*found);
  cache.collect(kPackLifetime, [&](const std::string& name) { return name.starts_with(stem); });
  fingerprint.wait_for_next_tick();
  const auto draft = cache.draft();
  Asset packed{.file = draft.create("mount")};
  images::pack_for_mount(installation, folder, home, progress, draft.path(), packed.file.get());
  packed.digest = digest_of_contents(packed.file.get());
  // No fingerprint stands for one that has changed meanwhile. It still needs a name, for a save to link to,
  // and for a shared folder of the emulated host to open it again.
  const bool has_changed = Fingerprint{folder, home}.digits() != fingerprint.digits();
  draft.commit_file("mount", packed.file.get(),
                    cache.path(has_changed ? stem + "changed" : pack_name(start, packed.file.get(), packed.digest)));
  return packed;
}

// The host's name may hold colons too. Docker's users add `:ro`.
Mount parse_mount(std::string_view text) {
  if (text.ends_with(":rw")) throw RequestError{"`mounts`: a mount is read-only; `out` and thaw cp bring files back"};
  const auto both = text.ends_with(":ro") && std::ranges::count(text, ':') > 1 ? text.substr(0, text.size() - 3) : text;
  const auto colon = both.rfind(':');
  if (colon == 0 || colon == std::string_view::npos || colon + 1 == both.size()) {
    throw RequestError{"`mounts`: ", quote(text), " is not HOST:GUEST; give both, as in ./data:/data"};
  }
  return {.host_path = std::string{both.substr(0, colon)}, .guest_path = std::string{both.substr(colon + 1)}};
}

void check_mounts(const std::vector<Mount>& mounts, const UserAndDir& where, std::size_t packed) {
  if (mounts.size() > monitor::kSpareSlots)
    throw RequestError{"`mounts`: a sandbox takes at most ", monitor::kSpareSlots};
  std::set<std::string> taken;
  for (std::size_t i = 0; i < mounts.size(); ++i) {
    const auto path = guest_path_of(mounts[i], where);
    const auto is_hidden = [&](const std::string& other) { return concat(other, '/').starts_with(path + '/'); };
    if (std::ranges::any_of(taken, is_hidden))
      throw RequestError{"`mounts`: ", quote(path), " would hide an earlier mount"};
    taken.insert(path);
    if (i >= packed) check_folder(mounts[i].host_path);
  }
}

void pack_mounts(const Installation& installation, SandboxOptions& options, std::vector<UniqueFd>& files) {
  if (options.mounts.size() == files.size()) return;
  const UserAndDir where{options.defaults};
  check_mounts(options.mounts, where, files.size());
  for (auto& mount : std::span{options.mounts}.subspan(files.size())) {
    mount.guest_path = guest_path_of(mount, where);
    mount.host_path = fs::canonical(mount.host_path);
    auto packed = packed_folder(installation, mount.host_path, options.progress);
    mount.digest = packed.digest;
    files.push_back(std::move(packed.file));
  }
}

void mount_in_guest(InitClient& init, const SandboxOptions& options, std::size_t slot, std::uint64_t size) {
  const auto& path = options.mounts.at(slot).guest_path;
  const exec::Mount request{path, slot * monitor::kSpareSlotBytes, size,
                            GuestFiles{init, options.defaults}.where().account.ids};
  Operation{init, request}.finish(cannot("mount on", path));
}

std::uint64_t remove_packed_folders(const Installation& installation, bool all) {
  return CacheDir{installation, "mounts"}.collect(kPackLifetime, [all](const auto&) { return all; });
}

}  // namespace thaw
