#include "sandbox/live/protocol.h"

#include <xxhash.h>

#include <filesystem>

namespace thaw::keeper {

std::string socket_name(const std::string& home, const std::string& id) {
  const auto real = std::filesystem::weakly_canonical(home + "/running").string();
  return concat("thaw/", ::geteuid(), '/', hex(XXH3_64bits(real.data(), real.size())), '/', id);
}

std::string running_folder(const Installation& installation) { return installation.make_state_folder("running"); }

std::vector<int> fds_of(const Snapshot& snapshot) {
  std::vector<int> fds;
  for (const auto& part : Snapshot::kParts) {
    if (snapshot.*part.file) fds.push_back((snapshot.*part.file).get());
  }
  for (const auto& mount : snapshot.mounts) fds.push_back(mount.get());
  return fds;
}

Snapshot snapshot_of(std::vector<UniqueFd> fds, std::initializer_list<UniqueFd Snapshot::*> members) {
  Snapshot snapshot;
  if (!fds.empty() && *members.begin() == &Snapshot::manifest) {
    const auto mounts = read_manifest(fds.front().get()).options.mounts;
    const auto is_packed = [](const Mount& mount) { return !mount.digest.empty(); };
    const auto first = fds.end() - std::min(std::ranges::count_if(mounts, is_packed), std::ssize(fds) - 1);
    snapshot.mounts.assign(std::make_move_iterator(first), std::make_move_iterator(fds.end()));
    fds.erase(first, fds.end());
  }
  for (std::size_t i = 0; i < std::min(fds.size(), members.size()); ++i)
    snapshot.*members.begin()[i] = std::move(fds[i]);
  return snapshot;
}

}  // namespace thaw::keeper
