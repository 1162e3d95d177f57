#include "sandbox/images/mounts.h"

#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "guest/protocol/files.h"
#include "sandbox/images/pack_cache.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;

std::string guest_path_of(const Mount& mount, const UserAndDir& place) {
  // Without the dot, a path of slashes alone would keep them all.
  const auto path = fs::path{concat("/.", place.path_of(mount.guest_path), '/')}.lexically_normal().string();
  const auto hides = [&](std::string_view own) { return path.starts_with(own) || own.starts_with(path); };
  if (mount.guest_path.empty() || std::ranges::any_of(std::array{"/dev/", "/proc/", "/sys/", "/run/thaw/"}, hides)) {
    throw BadInput{"--mount: ", quote(mount.guest_path), " cannot be mounted on; give a folder such as /data"};
  }
  return path.substr(0, path.size() - 1);
}

void check_folder(const std::string& path) {
  struct stat status{};
  if (path.find('\0') != std::string::npos) throw BadInput{"--mount: a path cannot hold a NUL character"};
  if (::stat(path.c_str(), &status) < 0) {
    throw BadInput{"--mount: cannot read ", quote(path), ": ", describe_errno(errno), "; check the path"};
  }
  if (!S_ISDIR(status.st_mode)) throw BadInput{"--mount: ", quote(path), " is no folder; --file copies a file in"};
}

}  // namespace

// The host's name may hold colons too. Docker's users add `:ro`.
Mount parse_mount(std::string_view text) {
  if (text.ends_with(":rw")) throw BadInput{"--mount: a mount is read-only; --out and thaw cp bring files back"};
  const auto both = text.ends_with(":ro") && std::ranges::count(text, ':') > 1 ? text.substr(0, text.size() - 3) : text;
  const auto colon = both.rfind(':');
  if (colon == 0 || colon == std::string_view::npos || colon + 1 == both.size()) {
    throw BadInput{"--mount: ", quote(text), " is not HOST:GUEST; give both, as in ./data:/data"};
  }
  return {.host_path = std::string{both.substr(0, colon)}, .guest_path = std::string{both.substr(colon + 1)}};
}

void check_mounts(const std::vector<Mount>& mounts, const UserAndDir& place, std::size_t packed) {
  if (mounts.size() > monitor::kSpareSlots) throw BadInput{"--mount: a sandbox takes at most ", monitor::kSpareSlots};
  std::set<std::string> taken;
  for (std::size_t i = 0; i < mounts.size(); ++i) {
    const auto path = guest_path_of(mounts[i], place);
    const auto is_hidden = [&](const std::string& other) { return concat(other, '/').starts_with(path + '/'); };
    if (std::ranges::any_of(taken, is_hidden)) throw BadInput{"--mount: ", quote(path), " would hide an earlier mount"};
    taken.insert(path);
    if (i >= packed) check_folder(mounts[i].host_path);
  }
}

void pack_mounts(VmSpec& spec, SandboxOptions& options) {
  if (options.mounts.size() == spec.mounts.size()) return;
  const UserAndDir place{options.defaults};
  check_mounts(options.mounts, place, spec.mounts.size());
  for (auto& mount : std::span{options.mounts}.subspan(spec.mounts.size())) {
    mount.guest_path = guest_path_of(mount, place);
    mount.host_path = fs::canonical(mount.host_path);
    auto packed = packed_folder(spec.installation, mount.host_path, options.progress);
    mount.digest = packed.digest;
    spec.mounts.push_back(std::move(packed.file));
  }
}

void mount_in_guest(InitClient& init, const SandboxOptions& options, std::size_t slot, std::uint64_t size) {
  const auto& path = options.mounts.at(slot).guest_path;
  init.ask(exec::Mount{path, slot * monitor::kSpareSlotBytes, size, UserAndDir{options.defaults}.user})
      ->finish(cannot("mount on", path));
}

}  // namespace thaw
