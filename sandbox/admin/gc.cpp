#include <algorithm>

#include "base/io.h"
#include "sandbox/build/step_cache.h"
#include "sandbox/images/pack_cache.h"
#include "sandbox/live/protocol.h"
#include "sandbox/run/result_cache.h"
#include "sandbox/store/image_store.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/vm/templates.h"

namespace thaw {
namespace {

std::vector<std::string> current_generations(const Installation& installation) {
  const auto kernel = installation.kernel(), initrd = installation.initrd();
  const HostCpu cpu;
  std::vector generations{template_generation(kernel, initrd, installation.image("default"), cpu)};
  for (const auto& digest : images::ImageStore{installation}.digests()) {
    generations.push_back(template_generation(kernel, initrd, {.digest = digest}, cpu));
  }
  return generations;
}

// A template's lock and drafts have its name, up to a dot. The lock of one that is still in use stays, since a builder
// may be waiting for it.
std::uint64_t remove_templates(const Installation& installation, bool all) {
  const auto current = current_generations(installation);
  const auto folder = installation.make_state_folder("templates") + '/';
  std::uint64_t freed = 0;
  for (const auto& name : list_folder(folder)) {
    const auto stem = name.substr(0, name.find('.'));
    const auto lock_path = concat(folder, stem, ".lock");
    if (::access(lock_path.c_str(), F_OK) < 0) continue;
    const auto lock = lock_file(lock_path, Lock::kIfFree);
    const bool is_current = std::ranges::any_of(current, [&](const auto& start) { return name.starts_with(start); });
    const bool is_draft = name.starts_with(stem + ".draft");
    if (lock && (!is_current || is_draft || (all && name == stem))) freed += remove_tree(folder + name);
  }
  return freed;
}

void remove_markers_of_killed_keepers(const Installation& installation) {
  const auto folder = keeper::running_folder(installation);
  for (const auto& id : list_folder(folder)) {
    if (const auto held = listen_abstract(keeper::socket_name(installation.home(), id)))
      remove_tree(concat(folder, '/', id));
  }
}

}  // namespace

std::uint64_t LiveSandboxes::collect_garbage(bool all_templates) const {
  const Installation installation{locations_};
  remove_markers_of_killed_keepers(installation);
  auto freed = images::ImageStore{installation}.collect_garbage();  // First, so that their templates go too.
  freed += remove_templates(installation, all_templates) + remove_expired_results(installation.home());
  freed +=
      remove_packed_folders(installation, all_templates) + images::remove_cached_steps(installation, all_templates);
  return freed + SnapshotStore{locations_}.collect_garbage();
}

}  // namespace thaw
