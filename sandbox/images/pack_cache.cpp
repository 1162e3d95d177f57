#include "sandbox/images/pack_cache.h"

#include <fcntl.h>
#include <xxhash.h>

#include <thread>

#include "base/codec.h"
#include "base/io.h"
#include "base/temp_folder.h"
#include "base/timeline.h"
#include "sandbox/images/import.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"
#include "sandbox/store/sums.h"

namespace thaw {
namespace {

class Examiner {
 public:
  explicit Examiner(FileId left_out) : left_out_{std::move(left_out)} {}

  // The depth is bounded by the length of a path.
  std::string examine(const std::string& path) {
    struct stat status{};
    if (::lstat(path.c_str(), &status) < 0 && errno != ENOENT) throw_errno("--mount: cannot read ", quote(path));
    if (!device_) device_ = status.st_dev;
    if (FileId{status.st_dev, status.st_ino} == left_out_) return {};
    if (status.st_dev != device_ && S_ISDIR(status.st_mode) && shows_kernel_state(path)) return {};
    newest_change_ns = std::max(newest_change_ns, to_nanoseconds(status.st_ctim));
    const auto facts =
        encode(status.st_dev, status.st_ino, status.st_mode, status.st_size, status.st_mtim, status.st_ctim);
    return S_ISDIR(status.st_mode) ? examine_entries(path, facts) : facts;
  }

  std::int64_t newest_change_ns = 0;

 private:
  std::string examine_entries(const std::string& folder, std::string facts) {
    for (const auto& name : list_folder(folder)) facts += encode(name, examine(concat(folder, '/', name)));
    const auto hash = XXH3_128bits(facts.data(), facts.size());
    return concat(hex(hash.high64), hex(hash.low64));
  }

  FileId left_out_;
  std::optional<dev_t> device_;
};

}  // namespace

Fingerprint fingerprint_of(const std::string& folder, FileId left_out) {
  Examiner examiner{left_out};
  auto digits = examiner.examine(folder);
  return {std::move(digits), examiner.newest_change_ns};
}

namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;

constexpr std::string_view kVersion = "v1";

nanoseconds now() { return std::chrono::system_clock::now().time_since_epoch(); }

// Those whose names start with one digit share a lock, so that the locks are few and need never be removed.
UniqueFd lock_for(const std::string& cache, char digit, Lock kind) {
  return lock_file(concat(cache, "/lock-", digit), kind);
}

std::optional<Asset> find(const std::string& cache, const std::string& start) {
  for (const auto& name : list_folder(cache)) {
    auto file = name.starts_with(start) ? open_within(AT_FDCWD, concat(cache, '/', name)) : UniqueFd{};
    if (!file) continue;
    ::futimens(file.get(), nullptr);
    return Asset{.file = std::move(file), .digest = name.substr(start.size())};
  }
  return std::nullopt;
}

// Under the lock of `digit`: drafts, what is stale, and whatever starts with `outdated`.
std::uint64_t sweep(const std::string& cache, char digit, const std::optional<std::string>& outdated) {
  std::uint64_t freed = 0;
  for (const auto& name : list_folder(cache)) {
    const auto path = concat(cache, '/', name);
    struct stat status{};
    if (name.front() != digit || ::lstat(path.c_str(), &status) < 0) continue;
    const bool is_stale = nanoseconds{to_nanoseconds(status.st_mtim)} + 24h < now();
    if (S_ISDIR(status.st_mode) || is_stale || (outdated && name.starts_with(*outdated))) freed += remove_tree(path);
  }
  return freed;
}

// A second change within one tick of the file system's clock would not show.
void wait_out(const Fingerprint& fingerprint) {
  const nanoseconds tick = fingerprint.newest_change_ns % std::nano::den == 0 ? 2s : 20ms;
  std::this_thread::sleep_for(std::min(tick, nanoseconds{fingerprint.newest_change_ns} + tick - now()));
}

}  // namespace

Asset packed_folder(const Installation& installation, const std::string& folder,
                    const std::function<void(std::string_view)>& progress) {
  const auto cache = installation.make_state_folder("mounts");
  const auto home = identify(hold_folder(installation.home()).get());
  const auto stem = concat(hex(XXH3_64bits(folder.data(), folder.size())), '-');
  const auto fingerprint = fingerprint_of(folder, home);
  if (fingerprint.digits.empty()) throw BadInput{"--mount: ", quote(folder), " holds thaw's own state"};
  const auto start = concat(stem, kVersion, '-', fingerprint.digits, '-');
  if (auto found = find(cache, start)) return std::move(*found);

  const auto lock = lock_for(cache, stem.front(), Lock::kExclusive);
  if (auto found = find(cache, start)) return std::move(*found);
  sweep(cache, stem.front(), stem);
  wait_out(fingerprint);
  const TempFolder draft{concat(cache, '/', stem)};
  const auto path = draft.path() + "/mount";
  Asset packed{.file = begin_file(path)};
  images::pack_for_mount(installation, folder, home, progress, draft.path(), packed.file.get());
  packed.digest = digest_of_contents(packed.file.get());
  // No fingerprint stands for one that has changed meanwhile. It still needs a name, for a save to link to,
  // and for a shared folder of the emulated host to open it again.
  const bool has_changed = fingerprint_of(folder, home) != fingerprint;
  const auto name = has_changed ? stem + "changed" : start + packed.digest;
  finish_file(packed.file.get(), path);
  check(::rename(path.c_str(), concat(cache, '/', name).c_str()), "cannot write in ", quote(cache));
  return packed;
}

std::uint64_t remove_packed_folders(const Installation& installation, bool all) {
  if (list_folder(installation.home() + "/mounts").empty()) return 0;
  const auto cache = installation.make_state_folder("mounts");
  std::uint64_t freed = 0;
  for (const char digit : kHexDigits) {
    if (const auto lock = lock_for(cache, digit, Lock::kIfFree))
      freed += sweep(cache, digit, all ? std::optional{""} : std::nullopt);
  }
  return freed;
}

}  // namespace thaw
