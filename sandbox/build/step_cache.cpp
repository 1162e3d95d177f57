#include "sandbox/build/step_cache.h"

#include <fcntl.h>

#include <filesystem>

#include "base/io.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"

namespace thaw::images {

namespace fs = std::filesystem;

std::string StepCache::path_of(const std::string& key) const {
  return concat(folder_, '/', key.substr(key.find(':') + 1));
}

UniqueFd StepCache::find(const std::string& key) const {
  auto file = open_within(AT_FDCWD, path_of(key));
  if (file) ::futimens(file.get(), nullptr);
  return file;
}

void StepCache::keep(const std::string& key, const std::string& path, int file) const {
  finish_file(file, path);
  check(::rename(path.c_str(), path_of(key).c_str()), "cannot write in ", quote(folder_));
}

std::uint64_t remove_cached_steps(const Installation& installation, bool all) {
  const auto folder = installation.home() + "/images/steps/";
  const auto oldest = fs::file_time_type::clock::now() - std::chrono::weeks{1};
  std::uint64_t freed = 0;
  for (const auto& name : list_folder(folder)) {
    std::error_code gone;
    if (all || fs::last_write_time(folder + name, gone) < oldest) freed += remove_tree(folder + name);
  }
  return freed;
}

}  // namespace thaw::images
