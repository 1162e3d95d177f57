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
std::string swept_prefix(const std::string& sweeper, bool look_again) {
  static std::mutex mutex;
  static std::string parent, prefix;
  static int lifeline = -1;  // Closed by our end alone, so that no order of destructors matters.
  const std::lock_guard held{mutex};
  if (const auto found = parent.empty() || look_again ? find_cgroup_parent() : parent; found != parent) {
    prefix = concat(found, '/', kCgroupPrefix, random_name(), '-');
    parent = found;
    lifeline = -1;
  }
  if (lifeline < 0 || has_hung_up(lifeline)) {
    Pipe pipe;
    start_detached(sweeper, {{prefix}, {"", pipe.read_end.get()}});
    lifeline = pipe.write_end.release();
  }
  return prefix;
}

}  // namespace

// The parent may have changed since it was found: systemd switches off the controllers that it does not use itself.
Cgroup::Cgroup(const std::string& sweeper, const Bounds& bounds) : memory_bytes_{bounds.memory_bytes} {
  for (const bool look_again : {false, true}) {
    try {
      make(swept_prefix(sweeper, look_again), bounds);
      return;
    } catch (const std::system_error& error) {
      ::rmdir(path_.c_str());
      if (is_shortage(error.code().value())) throw;
      if (look_again) throw RequestError{error.what()};
    }
  }
}

void Cgroup::make(const std::string& prefix, const Bounds& bounds) {
  path_ = prefix + random_name();
  check(::mkdir(path_.c_str(), 0755), "cannot make the cgroup ", quote(path_));
  write_file(path_ + "/cpu.max", concat(bounds.cpus * kCpuPeriodUs, ' ', kCpuPeriodUs));
  write_file(path_ + "/pids.max", concat(bounds.tasks));
  write_file(path_ + "/memory.max", concat(bounds.memory_bytes));
}

Cgroup::~Cgroup() { ::rmdir(path_.c_str()); }

UniqueFd Cgroup::open() const { return open_file(path_, O_PATH | O_DIRECTORY); }

bool Cgroup::ran_out_of_memory() const {
  return number_after(read_if_there(path_ + "/memory.events"), "oom_kill ").value_or(0) != 0;
}

void Cgroup::make_room_for_files(std::uint64_t bytes) {
  const std::lock_guard held{mutex_};
  const auto left = number_after(read_if_there(path_ + "/memory.stat"), "shmem ").value_or(file_bytes_);
  file_bytes_ = std::min(file_bytes_, left) + bytes;
  write_file(path_ + "/memory.max", concat(memory_bytes_ + file_bytes_));
}

}  // namespace thaw::jail
