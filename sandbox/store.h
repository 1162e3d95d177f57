#pragma once

#include <string>
#include <vector>

#include "base/temp_folder.h"
#include "sandbox/backend.h"

namespace thaw {

enum class Shelf { kSaved, kPaused };

// Sandboxes on disk. Each is a folder in `stored`, which a link on its shelf names: a link is replaced in one step on
// every file system. The folder has a hard link to its template's memory and to its image, so it needs nothing else.
class Store {
 public:
  // A folder that is being filled, which the garbage collector waits for.
  class Draft {
   public:
    Draft(const Store& store, Shelf shelf, const std::string& name);

    UniqueFd make(const char* name);
    // Adds the parts that were not made here, and puts the whole in the place of what had the name.
    void commit(const Likeness& likeness);

   private:
    const Store& store_;
    std::string link_;
    UniqueFd lock_;
    TempFolder folder_;
    std::vector<std::string_view> made_;
  };

  explicit Store(const Locations& locations) : installation_{locations} {}

  std::vector<std::string> names(Shelf shelf) const;
  bool has(Shelf shelf, const std::string& name) const;
  // Throws BadInput if it is not there, or not whole.
  Likeness open(Shelf shelf, const std::string& name) const;
  bool remove(Shelf shelf, const std::string& name) const;

  // What no link names. Returns the bytes freed.
  std::uint64_t collect_garbage() const;

 private:
  std::string link_of(Shelf shelf, const std::string& name) const;
  std::string folder() const { return installation_.make_state_folder("stored"); }
  void pin_image(const Likeness& likeness, const std::string& path) const;

  Installation installation_;
};

// With today's date, and the expiry of a new one.
Manifest for_saving(Manifest manifest);

// Counts only what no other name holds on to.
std::uint64_t remove_tree(const std::string& path);

}  // namespace thaw
