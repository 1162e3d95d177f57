#pragma once

#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/io.h"
#include "sandbox/store/sums.h"
#include "thaw/verify.h"

namespace thaw {

// Reads a file once, however many folders have a link to it.
class ChecksumCache {
 public:
  Sum sum(int file);
  std::optional<bool> matches(int file, const std::string& digest);  // As `has_digest`.

 private:
  // With the time of its last write, since the number of a file that has gone may be given to another.
  using Key = std::tuple<FileId, std::int64_t, std::int64_t>;
  static Key key_of(int file);

  std::map<Key, Sum> sums_;
  std::map<std::pair<Key, std::string>, std::optional<bool>> matches_;
};

// Gathers what is wrong with the files of a template or a stored sandbox.
class FolderCheck {
 public:
  using Test = std::function<void(int file)>;  // Throws RequestError for damage.

  FolderCheck(std::string path, ChecksumCache& checksums);

  // None if they are missing or cannot be used, which has been noted then.
  const std::optional<Sums>& sums() const { return sums_; }
  bool has(const std::string& name) const;

  // Compares a file with its checksum, if it has one, and then lets `test` look at it.
  void check(const std::string& name, const Test& test = {});
  void leave_unchecked(std::string why) { gaps_.push_back(std::move(why)); }

  const std::vector<std::string>& damaged_files() const { return damaged_; }
  // False if the folder was removed or replaced meanwhile, which may have looked like damage.
  bool is_current() const;
  // With its verdict and problem.
  Inspection inspection(Inspection::Kind kind, std::string name) const;

 private:
  void compare(const std::string& name, int file);

  std::string path_;
  ChecksumCache& checksums_;
  UniqueFd folder_;
  std::optional<Sums> sums_;
  std::vector<std::string> damaged_, faults_, gaps_;
};

// Throws RequestError unless the sizes are the same.
void require_size(std::uint64_t found, std::uint64_t expected);

}  // namespace thaw
