#pragma once

#include "sandbox/store/installation.h"

namespace thaw::images {

// The files of build steps, in `images/steps`, each under the digest of all that led to it. They are a cache.
class StepCache {
 public:
  explicit StepCache(const Installation& installation) : folder_{installation.make_state_folder("images/steps")} {}

  UniqueFd find(const std::string& key) const;  // Or none.
  // Moves the file in, from within the home.
  void keep(const std::string& key, const std::string& path, int file) const;

 private:
  std::string path_of(const std::string& key) const;

  std::string folder_;
};

// Those that no build has used for a week, or all. Returns the bytes freed.
std::uint64_t remove_cached_steps(const Installation& installation, bool all);

}  // namespace thaw::images
