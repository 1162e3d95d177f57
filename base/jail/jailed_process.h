#pragma once

#include <optional>

#include "base/child_process.h"
#include "base/jail/cgroup.h"

namespace thaw::jail {

// What a monitor needs for a guest of this shape. The files that it writes count too where they lie in memory.
Bounds bounds_for(std::uint32_t cpus, std::uint64_t guest_bytes);

// Whether what a process writes to the file is charged to its cgroup for good.
bool lies_in_memory(int file);

// Starts `thaw-vmm` in the parts of its jail that only a parent can give: a cgroup, a PID namespace and, unless we are
// root, a user namespace. The monitor is told which of them the host forbids, and builds the rest.
class JailedProcess {
 public:
  JailedProcess(const std::string& program, const std::vector<Argument>& arguments, const Bounds& bounds);

  const ChildProcess& process() const { return *process_; }  // NOLINT(bugprone-unchecked-optional-access)

  std::string describe_end() const;  // Waits for it.

  // For files that it is asked to fill.
  void make_room_for_files(std::uint64_t bytes);

 private:
  std::optional<Cgroup> cgroup_;
  std::optional<ChildProcess> process_;
};

}  // namespace thaw::jail
