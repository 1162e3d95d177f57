#include "sandbox/runs/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "base/io.h"
#include "base/text.h"
#include "base/units.h"

namespace thaw {
namespace {

constexpr auto kNoLimit = std::numeric_limits<std::uint64_t>::max();

std::string read_if_there(const std::string& path) {
  try {
    return read_file(path, kMiB);
  } catch (const std::runtime_error&) {
    return "";
  }
}

// `marker` starts the group's path in /proc/self/cgroup. A container may see its own group as the top one.
std::uint64_t least_limit(const std::string& groups, std::string_view marker, const std::string& top,
                          std::string_view file) {
  const auto at = groups.find(marker);
  if (at == std::string::npos) return kNoLimit;
  const auto start = at + marker.size();
  auto group = groups.substr(start, groups.find('\n', start) - start);
  for (auto least = kNoLimit;; group.resize(group.rfind('/'))) {
    const auto text = read_if_there(concat(top, group, '/', file));
    least = std::min(least, parse_number(text.substr(0, text.find('\n'))).value_or(kNoLimit));
    if (group.find('/') == std::string::npos) return least;
  }
}

}  // namespace

std::uint64_t usable_host_memory(const std::string& root) {
  const auto groups = '\n' + read_if_there(root + "/proc/self/cgroup");
  return std::min({static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES)) * kPageSize,
                   least_limit(groups, "\n0::", root + "/sys/fs/cgroup", "memory.max"),
                   least_limit(groups, ":memory:", root + "/sys/fs/cgroup/memory", "memory.limit_in_bytes")});
}

}  // namespace thaw
