#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// This process's place among the host's cgroups. `root` stands in for "/" in tests.
namespace thaw::jail {

// Nothing if the file cannot be had, unless that is for a shortage.
std::string read_if_there(const std::string& path);

// The number on the line of such a file that begins with `label`.
std::optional<std::uint64_t> number_after(const std::string& text, const std::string& label = "");

std::string cgroup_membership(const std::string& root);

// The folders of our cgroup and of each above it, nearest first: in version 2, or in version 1's tree of `controller`.
// A container may see its own group as the top one.
std::vector<std::string> own_cgroups(const std::string& membership, const std::string& root,
                                     std::string_view controller = "");

// The cgroup under which we can make one with limits on CPU, memory and tasks. It is never outside a group that
// limits ours. Throws RequestError with the reason, if there is none.
std::string find_cgroup_parent(const std::string& root = "");

}  // namespace thaw::jail
