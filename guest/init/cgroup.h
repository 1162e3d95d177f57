#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/unique_fd.h"

namespace thaw::init {

// Holds one command and all that it starts.
class Cgroup {
 public:
  explicit Cgroup(std::string path);

  int fd() const { return folder_.get(); }
  const std::string& path() const { return path_; }

  void kill() const;
  std::uint64_t cpu_us() const;
  std::uint64_t peak_memory() const;
  bool ran_out_of_memory() const;

 private:
  UniqueFd open(const char* file, int flags) const;

  std::string path_;
  UniqueFd folder_, cpu_stat_, memory_peak_;  // Each command's end reads these two.
};

// All commands share one parent, whose memory limit leaves the init and the kernel a reserve.
class Cgroups {
 public:
  Cgroups();

  Cgroup make();
  // It is removed later, once it is empty: that is slow, and nobody should wait for it.
  void retire(const Cgroup& cgroup) { retired_.push_back(cgroup.path()); }

 private:
  std::uint64_t made_ = 0;
  std::vector<std::string> retired_;
};

}  // namespace thaw::init
