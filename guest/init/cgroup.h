#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "base/unique_fd.h"

namespace thaw::init {

// Holds one command and all that it starts.
class Cgroup {
 public:
  explicit Cgroup(std::string path);

  int fd() const { return folder_.get(); }
  UniqueFd open(const char* file, int flags) const;

  void limit_processes(std::uint32_t count);
  void kill() const;
  void kill_all_but(pid_t spared);
  // Fails while it holds a process. It is slow, so nobody should wait for it.
  bool remove() const;

  bool holds(pid_t pid) const;
  pid_t first_process() const;
  std::uint64_t cpu_us() const;
  std::uint64_t peak_memory() const;
  std::uint64_t refused_forks() const;
  bool ran_out_of_memory() const;

 private:
  std::string path_;
  UniqueFd folder_, cpu_stat_, memory_peak_;  // Each command's end reads these two.
  std::uint32_t processes_ = 0;
};

// Stops or starts all commands. Stopping returns when none is left in the kernel, where it might draw random bytes.
void freeze_commands(bool is_frozen);

// All commands share one parent, whose memory limit leaves the init and the kernel a reserve.
class Cgroups {
 public:
  Cgroups();
  Cgroup make();

 private:
  std::uint64_t made_ = 0;
};

}  // namespace thaw::init
