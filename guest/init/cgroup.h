#pragma once

#include <cstdint>
#include <optional>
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
  std::uint64_t cpu_us() const { return read_number("cpu.stat", "usage_usec "); }
  std::uint64_t peak_memory() const { return read_number("memory.peak", ""); }
  bool ran_out_of_memory() const { return read_number("memory.events", "oom_kill ") > 0; }

 private:
  std::uint64_t read_number(const char* file, std::string_view label) const;

  std::string path_;
  UniqueFd folder_;
};

// All commands share one parent, whose memory limit leaves the init and the kernel a reserve.
class Cgroups {
 public:
  Cgroups();

  Cgroup take();
  // It is removed later, once it is empty: that is slow, and nobody should wait for it.
  void retire(const Cgroup& cgroup) { retired_.push_back(cgroup.path()); }

  // Makes the next command's cgroup now.
  void prepare();

 private:
  Cgroup make();

  std::uint64_t made_ = 0;
  std::optional<Cgroup> spare_;
  std::vector<std::string> retired_;
};

}  // namespace thaw::init
