#pragma once

#include <cstdint>
#include <string>

// Tests give another `root`.
namespace thaw {

// Each figure is the host's, or less if this process's cgroup or one above it has a limit.
struct HostMemory {
  std::uint64_t usable = 0;
  std::uint64_t available = 0;  // Free, or held only by the page cache.
};

HostMemory host_memory(const std::string& root = "");

// Throws if less is available than the reserve that running sandboxes may need to grow.
void require_memory_for_a_sandbox(const std::string& root = "");

}  // namespace thaw
