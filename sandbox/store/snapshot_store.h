#pragma once

#include <string>
#include <vector>

#include "base/sealed_file.h"
#include "base/temp_folder.h"
#include "sandbox/vm/backend.h"

namespace thaw {

enum class SnapshotKind { kSaved, kPaused };

// The monitor's files, whose envelopes can be checked here. Which versions can be restored is for the monitor to say.
constexpr FileFormat kAnyState{.magic = "thawsnap", .name = "snapshot state", .version = UINT32_MAX};
constexpr FileFormat kAnyWorkingSet{.magic = "thawwset", .name = "working set", .version = UINT32_MAX};

// Sandboxes on disk. Each is a folder in `stored`, which a link in `saved` or `paused` names: a link is replaced in one
// step on every file system. The folder has a hard link to its template's memory, its image and its mounts, so it needs
// nothing else.
class SnapshotStore {
 public:
  // A folder that is being filled, which the garbage collector waits for.
  class Draft {
   public:
    Draft(const SnapshotStore& store, SnapshotKind kind, const std::string& name);

    UniqueFd make(const char* name);
    // Adds the parts that were not made here and the checksums, and puts the whole in the place of what had the name.
    void commit(const Snapshot& snapshot);

   private:
    void complete(const Snapshot& snapshot);

    const SnapshotStore& store_;
    std::string link_;
    UniqueFd lock_;
    TempFolder folder_;
    std::vector<std::string_view> made_;
  };

  // Throws BadInput if the home is not private.
  explicit SnapshotStore(const Locations& locations);

  std::vector<std::string> names(SnapshotKind kind) const;
  bool has(SnapshotKind kind, const std::string& name) const;
  // Throws BadInput if it is not there, or not whole.
  Snapshot open(SnapshotKind kind, const std::string& name) const;
  bool remove(SnapshotKind kind, const std::string& name) const;

  // Throws BadInput for a name that no sandbox can have.
  std::string link_of(SnapshotKind kind, const std::string& name) const;
  // Keeps later saves from sharing this file, if it is the store's copy of the image. Those that have it keep it.
  void distrust_image(int file, const std::string& digest) const;

  // What no link names. Returns the bytes freed.
  std::uint64_t collect_garbage() const;

 private:
  std::string folder() const { return installation_.make_state_folder("stored"); }
  std::string shared_image(std::string digest) const;
  void pin_image(const Snapshot& snapshot, const std::string& path) const;

  Installation installation_;
};

// With today's date, the expiry of a new one, and any ports of the host's.
Manifest for_saving(Manifest manifest);

std::string mount_file_name(std::size_t index);

// How the refusal of a stored sandbox begins.
std::string cannot_resume(const std::string& name);

// Counts only what no other name holds on to.
std::uint64_t remove_tree(const std::string& path);

}  // namespace thaw
