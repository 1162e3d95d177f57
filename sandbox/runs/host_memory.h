#pragma once

#include <cstdint>
#include <string>

namespace thaw {

// The host's memory, or less if this process's cgroup or one above it has a limit. Tests give another `root`.
std::uint64_t usable_host_memory(const std::string& root = "");

}  // namespace thaw
