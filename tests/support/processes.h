#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

// What /proc says of a process.
namespace thaw::test {

// Nothing, if it has gone.
std::string proc_file(pid_t pid, std::string_view name);
std::string proc_link(pid_t pid, std::string_view name);

// The rest of the line that begins with `label`, with single spaces between its words.
std::string field_in(const std::string& text, std::string_view label);

// Its children that run the program of this name.
std::vector<pid_t> children_named(pid_t parent, std::string_view name);

bool has_ended(pid_t pid);

// The folder of its cgroup.
std::string cgroup_of(pid_t pid);

}  // namespace thaw::test
