#pragma once

#include <sys/stat.h>

#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace thaw::images {

struct ContextFile {
  UniqueFd open() const;

  std::string host_path;
  std::string path;  // From its source, with a slash in front. The source itself has none.
  struct stat status{};
  std::string target;  // Of a link.
};

// What one name in a COPY stands for. A folder comes before what it holds.
struct Source {
  std::string name;
  std::vector<ContextFile> files;
};

// The folder that a build copies from, less what its .dockerignore names and thaw's own home.
// Nothing outside it can be reached. Whatever cannot be done throws RequestError.
class Context {
 public:
  Context(const std::string& folder, const std::string& home);

  // Sorted.
  std::vector<Source> find(const std::string& pattern) const;

 private:
  std::vector<std::string> entries_matching(const std::string& path, const std::string& part) const;
  using Parts = std::vector<std::string>;
  struct Ignored {
    Parts pattern;
    bool is_exception = false;
  };

  bool ignores(const std::string& host_path) const;
  std::string inside(const std::string& host_path) const;
  void list(const std::string& host_path, const std::string& path, std::vector<ContextFile>& files) const;

  std::string root_, home_;  // Without links, and with a slash at their ends.
  std::vector<Ignored> ignored_;
};

}  // namespace thaw::images
