#include "tests/support/processes.h"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/io.h"
#include "base/text.h"

namespace thaw::test {

std::string proc_file(pid_t pid, std::string_view name) {
  std::ostringstream text;
  text << std::ifstream{concat("/proc/", pid, '/', name)}.rdbuf();
  return text.str();
}

std::string proc_link(pid_t pid, std::string_view name) {
  std::error_code gone;
  return std::filesystem::read_symlink(concat("/proc/", pid, '/', name), gone);
}

std::string field_in(const std::string& text, std::string_view label) {
  const auto at = ('\n' + text).find(concat('\n', label));
  if (at == std::string::npos) return concat("(no ", label, ')');
  const auto start = at + label.size();
  std::istringstream words{text.substr(start, text.find('\n', start) - start)};
  std::string joined;
  for (std::string word; words >> word;) joined += concat(joined.empty() ? "" : " ", word);
  return joined;
}

std::vector<pid_t> children_named(pid_t parent, std::string_view name) {
  std::vector<pid_t> found;
  for (const auto& thread : list_folder(concat("/proc/", parent, "/task"))) {
    std::istringstream children{proc_file(parent, concat("task/", thread, "/children"))};
    for (pid_t child = 0; children >> child;) {
      if (proc_file(child, "comm") == concat(name, '\n')) found.push_back(child);
    }
  }
  return found;
}

// Its first thread may be dead while the others still end.
bool has_ended(pid_t pid) {
  const auto status = proc_file(pid, "status");
  return status.empty() || (field_in(status, "State:").starts_with('Z') && field_in(status, "Threads:") == "1");
}

std::string cgroup_of(pid_t pid) { return "/sys/fs/cgroup" + field_in(proc_file(pid, "cgroup"), "0::"); }

}  // namespace thaw::test
