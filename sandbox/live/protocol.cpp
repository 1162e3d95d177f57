#include "sandbox/live/protocol.h"

#include <xxhash.h>

#include <filesystem>

namespace thaw::keeper {

std::string socket_name(const std::string& home, const std::string& id) {
  const auto real = std::filesystem::weakly_canonical(home + "/running").string();
  return concat("thaw/", ::geteuid(), '/', hex(XXH3_64bits(real.data(), real.size())), '/', id);
}

std::string running_folder(const Installation& installation) { return installation.make_state_folder("running"); }

std::vector<int> fds_of(const Likeness& likeness) {
  std::vector<int> fds;
  for (const auto& part : Likeness::kParts) {
    if (likeness.*part.file) fds.push_back((likeness.*part.file).get());
  }
  for (const auto& mount : likeness.mounts) fds.push_back(mount.get());
  return fds;
}

Likeness likeness_of(std::vector<UniqueFd> fds, std::initializer_list<UniqueFd Likeness::*> members) {
  Likeness likeness;
  if (!fds.empty() && *members.begin() == &Likeness::manifest) {
    const auto mounts = read_manifest(fds.front().get()).options.mounts;
    const auto is_packed = [](const Mount& mount) { return !mount.digest.empty(); };
    const auto first = fds.end() - std::min(std::ranges::count_if(mounts, is_packed), std::ssize(fds) - 1);
    likeness.mounts.assign(std::make_move_iterator(first), std::make_move_iterator(fds.end()));
    fds.erase(first, fds.end());
  }
  for (std::size_t i = 0; i < std::min(fds.size(), members.size()); ++i)
    likeness.*members.begin()[i] = std::move(fds[i]);
  return likeness;
}

}  // namespace thaw::keeper
