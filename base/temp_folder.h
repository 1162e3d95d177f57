#pragma once

#include <string>

namespace thaw {

// A new, private folder that is removed with this object.
class TempFolder {
 public:
  // Six random characters follow `prefix`.
  explicit TempFolder(const std::string& prefix);
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  void keep() { kept_ = true; }

 private:
  std::string path_;
  bool kept_ = false;
};

}  // namespace thaw
