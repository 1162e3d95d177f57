#include "base/jail/cgroup.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <mutex>

#include "base/child_process.h"
#include "base/io.h"
#include "base/jail/cgroup_tree.h"
#include "base/random_name.h"

namespace thaw::jail {
namespace {

constexpr std::uint64_t kCpuPeriodUs = 100'000;

// What the paths of this process's cgroups begin with. One sweeper waits for the process's end, and removes them all.
std::string swept_prefix(const std::string& sweeper) {
  static std::mutex mutex;
  static std::string prefix;
  static int lifeline = -1;  // Closed by our end alone, so that no order of destructors matters.
  const std::lock_guard held{mutex};
  if (prefix.empty()) prefix = concat(find_cgroup_parent(), '/', kCgroupPrefix, random_name(), '-');
  if (lifeline < 0 || has_hung_up(lifeline)) {
    Pipe pipe;
    start_detached(sweeper, {{prefix}, {"", pipe.read_end.get()}});
    lifeline = pipe.write_end.release();
  }
  return prefix;
}

}  // namespace

Cgroup::Cgroup(const std::string& sweeper, const Bounds& bounds) {
  try {
    path_ = swept_prefix(sweeper) + random_name();
    check(::mkdir(path_.c_str(), 0755), "cannot make the cgroup ", quote(path_));
    write_file(path_ + "/cpu.max", concat(bounds.cpus * kCpuPeriodUs, ' ', kCpuPeriodUs));
    write_file(path_ + "/pids.max", concat(bounds.tasks));
    add_memory(static_cast<std::int64_t>(bounds.memory_bytes));
  } catch (const std::system_error& error) {
    ::rmdir(path_.c_str());
    if (is_shortage(error.code().value())) throw;
    throw BadInput{error.what()};
  }
}

Cgroup::~Cgroup() { ::rmdir(path_.c_str()); }

UniqueFd Cgroup::open() const { return open_file(path_, O_PATH | O_DIRECTORY); }

bool Cgroup::ran_out_of_memory() const {
  const auto events = read_if_there(path_ + "/memory.events");
  return events.find("\noom_kill ") != std::string::npos && events.find("\noom_kill 0") == std::string::npos;
}

void Cgroup::add_memory(std::int64_t bytes) {
  const std::lock_guard held{mutex_};
  write_file(path_ + "/memory.max", concat(memory_bytes_ + bytes));
  memory_bytes_ += bytes;
}

}  // namespace thaw::jail
