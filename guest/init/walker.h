#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include <memory>
#include <vector>

#include "guest/init/operation.h"

namespace thaw::init {

// Lists a tree with its user's rights, a few entries in each round.
class Walker final : public Operation {
 public:
  Walker(exec::Walk request, Replies replies);

  void watch(Poller& poller) override;

 private:
  struct Close {
    void operator()(DIR* folder) const { ::closedir(folder); }
  };
  struct Level {
    std::unique_ptr<DIR, Close> folder;
    std::string prefix;
  };

  bool enter(int parent, const char* name, int flags, std::string prefix);
  void visit(int parent, const char* name, const std::string& path);
  void add(int parent, const char* name, const std::string& path, const struct stat& status);

  exec::Walk request_;
  dev_t device_ = 0;
  std::vector<Level> levels_;
  std::string found_;
};

}  // namespace thaw::init
