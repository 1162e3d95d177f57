#include "base/jail/cgroup_tree.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "base/io.h"
#include "base/units.h"

namespace thaw::jail {
namespace {

constexpr std::array kControllers{"cpu", "memory", "pids"};

bool hands_out_controllers(const std::string& folder) {
  auto words = ' ' + read_if_there(folder + "/cgroup.subtree_control");
  std::ranges::replace(words, '\n', ' ');
  return std::ranges::all_of(kControllers,
                             [&](const char* name) { return words.find(concat(' ', name, ' ')) != std::string::npos; });
}

bool enable_controllers(const std::string& folder) {
  const UniqueFd file{::open((folder + "/cgroup.subtree_control").c_str(), O_WRONLY | O_CLOEXEC)};
  if (!file && is_shortage(errno)) throw_errno("cannot open a cgroup");
  constexpr std::string_view kRequest = "+cpu +memory +pids";
  return ::write(file.get(), kRequest.data(), kRequest.size()) > 0;
}

// A limit on tasks does not count, since systemd sets one on every unit.
bool has_limits(const std::string& folder) {
  return std::ranges::any_of(std::array{"/memory.max", "/memory.high", "/cpu.max", "/cpuset.cpus"},
                             [&](const char* file) {
                               const auto text = read_if_there(folder + file);
                               return text.size() > 1 && !text.starts_with("max");
                             });
}

}  // namespace

std::string read_if_there(const std::string& path) {
  const UniqueFd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!file && is_shortage(errno)) throw_errno("cannot open ", quote(path));
  return file ? read_to_end(file.get(), kMiB) : "";
}

std::optional<std::uint64_t> number_after(const std::string& text, const std::string& label) {
  const auto line = ('\n' + text).find('\n' + label);
  if (line == std::string::npos) return std::nullopt;
  const auto start = std::min(text.find_first_not_of(' ', line + label.size()), text.size());
  return parse_number(text.substr(start, text.find_first_of(" \n", start) - start));
}

std::string cgroup_membership(const std::string& root) { return read_if_there(root + "/proc/self/cgroup"); }

std::vector<std::string> own_cgroups(const std::string& membership, const std::string& root,
                                     std::string_view controller) {
  const auto groups = '\n' + membership;
  const auto marker = controller.empty() ? "\n0::" : concat(':', controller, ':');
  const auto at = groups.find(marker);
  if (at == std::string::npos) return {};
  const auto start = at + marker.size();
  auto path = groups.substr(start, groups.find('\n', start) - start);
  if (path == "/" || path.starts_with("/..")) path.clear();
  const auto top = concat(root, "/sys/fs/cgroup", controller.empty() ? "" : "/", controller);
  std::vector folders{top + path};
  while (path.find('/') != std::string::npos) folders.push_back(top + path.erase(path.rfind('/')));
  return folders;
}

// A group that holds processes cannot hand out controllers, unless it is the host's top one. So the parent is mostly
// above our own. The controllers are switched on only where nothing else will do, and then as far up as we may,
// because that changes how the CPU is shared among a group's children.
std::string find_cgroup_parent(const std::string& root) {
  std::vector<std::string> candidates;
  bool is_limited = false;
  for (const auto& folder : own_cgroups(cgroup_membership(root), root)) {
    if (::faccessat(AT_FDCWD, (folder + "/cgroup.subtree_control").c_str(), W_OK, AT_EACCESS) != 0) break;
    if (hands_out_controllers(folder)) return folder;
    candidates.push_back(folder);
    is_limited = has_limits(folder);
    if (is_limited) break;
  }
  for (const auto& folder : std::views::reverse(candidates)) {
    if (enable_controllers(folder)) return folder;
  }
  if (::access((root + "/sys/fs/cgroup/cgroup.controllers").c_str(), F_OK) != 0) {
    throw RequestError{"this host has no cgroup v2 at /sys/fs/cgroup; boot it with systemd.unified_cgroup_hierarchy=1"};
  }
  if (candidates.empty())
    throw RequestError{"this user may make no cgroup here; run under `systemd-run --user --scope`"};
  throw RequestError{"no cgroup ", is_limited ? "within our own limits" : "that we may use",
                     " can hand out cpu, memory and pids; delegate them, and run in a subgroup"};
}

}  // namespace thaw::jail
