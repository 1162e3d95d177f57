#pragma once

#include <dirent.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace thaw::init {

// Goes through folders one name at a time, depth first, so that the init can turn to other work in between.
class TreeWalk {
 public:
  static constexpr int kNamesPerRound = 256;

  // Valid until the next one.
  struct Item {
    int parent;
    const char* name;
    std::string path;
  };

  // The folder's names come next, with `prefix` in front as their paths. Returns false, and leaves `errno`, if it
  // cannot be opened.
  bool enter(int parent, const char* name, int flags, std::string prefix);
  bool enter(const Item& folder);

  std::optional<Item> next();
  std::size_t depth() const { return levels_.size(); }  // Of the last item, from 1; zero at the end.

 private:
  struct Close {
    void operator()(DIR* folder) const { ::closedir(folder); }
  };
  struct Level {
    std::unique_ptr<DIR, Close> folder;
    std::string prefix;
  };

  std::vector<Level> levels_;
};

std::string link_target(int parent, const char* name);

}  // namespace thaw::init
