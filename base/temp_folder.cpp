#include "base/temp_folder.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace thaw {

TempFolder::TempFolder(const std::string& prefix) : path_{prefix + "XXXXXX"} {
  if (::mkdtemp(path_.data()) == nullptr) throw_errno("cannot make the folder ", quote(path_));
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  if (!kept_) std::filesystem::remove_all(path_, ignored);
}

}  // namespace thaw
