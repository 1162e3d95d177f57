#include "guest/init/cgroup.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <array>
#include <charconv>
#include <csignal>

#include "base/error.h"
#include "base/io.h"
#include "base/units.h"
#include "guest/protocol.h"

namespace thaw::init {
namespace {

constexpr std::string_view kRoot = "/sys/fs/cgroup", kParent = "/sys/fs/cgroup/commands";
constexpr std::string_view kControllers = "+memory +pids";
constexpr std::uint64_t kReserve = 8 * kMiB;

UniqueFd make_cgroup(const std::string& path) {
  check(::mkdir(path.c_str(), 0755), "making a cgroup");
  return open_file(path, O_RDONLY | O_DIRECTORY);
}

// Zero if it cannot be read: a missing figure is no reason to lose the exit status.
std::uint64_t read_number(const UniqueFd& file, std::string_view label) {
  std::array<char, 256> buffer{};
  const auto count = ::pread(file.get(), buffer.data(), buffer.size(), 0);
  const std::string_view text{buffer.data(), count < 0 ? 0 : static_cast<std::size_t>(count)};
  std::uint64_t number = 0;
  if (const auto at = text.find(label); at != std::string_view::npos) {
    std::from_chars(text.begin() + at + label.size(), text.end(), number);
  }
  return number;
}

}  // namespace

Cgroup::Cgroup(std::string path)
    : path_{std::move(path)},
      folder_{make_cgroup(path_)},
      cpu_stat_{open("cpu.stat", O_RDONLY)},
      memory_peak_{open("memory.peak", O_RDONLY)} {
  // A command that lost some of its processes would only fail in a more puzzling way.
  write_all(open("memory.oom.group", O_WRONLY).get(), "1");
  limit_processes(exec::kUsualProcesses);
}

// The kernel refuses a number above its own limit.
void Cgroup::limit_processes(std::uint32_t count) {
  constexpr std::uint32_t kMost = 1 << 22;
  if (std::exchange(processes_, count) != count)
    write_all(open("pids.max", O_WRONLY).get(), concat(std::min(count, kMost)));
}

bool Cgroup::remove() const { return ::rmdir(path_.c_str()) == 0 || errno == ENOENT; }

bool Cgroup::holds(pid_t pid) const {
  const UniqueFd file{::open(concat("/proc/", pid, "/cgroup").c_str(), O_RDONLY | O_CLOEXEC)};
  return read_number(file, concat(kParent.substr(kRoot.size()), '/')) == parse_number(path_.substr(kParent.size() + 1));
}

pid_t Cgroup::first_process() const { return static_cast<pid_t>(read_number(open("cgroup.procs", O_RDONLY), "")); }

// No fork succeeds meanwhile, or until the limit is set again.
void Cgroup::kill_all_but(pid_t spared) {
  limit_processes(0);
  const auto text = read_to_end(open("cgroup.procs", O_RDONLY).get(), kGiB);
  for (std::string_view rest = text; !rest.empty();
       rest.remove_prefix(std::min(rest.find('\n'), rest.size() - 1) + 1)) {
    const auto pid = static_cast<pid_t>(parse_number(rest.substr(0, rest.find('\n'))).value_or(0));
    if (pid > 1 && pid != spared) ::kill(pid, SIGKILL);
  }
}

std::uint64_t Cgroup::refused_forks() const { return read_number(open("pids.events", O_RDONLY), "max "); }

UniqueFd Cgroup::open(const char* file, int flags) const { return UniqueFd{::openat(fd(), file, flags | O_CLOEXEC)}; }

void Cgroup::kill() const {
  const auto file = open("cgroup.kill", O_WRONLY);
  retry_interrupted([&] { return ::write(file.get(), "1", 1); });
}

std::uint64_t Cgroup::cpu_us() const { return read_number(cpu_stat_, "usage_usec "); }
std::uint64_t Cgroup::peak_memory() const { return read_number(memory_peak_, ""); }
bool Cgroup::ran_out_of_memory() const { return read_number(open("memory.events", O_RDONLY), "oom_kill ") > 0; }

// A container engine makes cgroups beside ours, and may remove one at any time.
void freeze_commands(bool is_frozen) {
  constexpr int kMostWaits = 50, kWaitMs = 100;  // For one that cannot be interrupted.
  std::vector<UniqueFd> all_events;
  for (const auto& name : list_folder(std::string{kRoot})) {
    const UniqueFd control{::open(concat(kRoot, '/', name, "/cgroup.freeze").c_str(), O_WRONLY | O_CLOEXEC)};
    if (!control || ::write(control.get(), is_frozen ? "1" : "0", 1) < 0 || !is_frozen) continue;
    all_events.emplace_back(::open(concat(kRoot, '/', name, "/cgroup.events").c_str(), O_RDONLY | O_CLOEXEC));
  }
  int waits = 0;
  for (const auto& events : all_events) {
    for (; read_number(events, "frozen ") == 0 && waits < kMostWaits; ++waits) {
      pollfd change{.fd = events.get(), .events = POLLPRI, .revents = 0};
      ::poll(&change, 1, kWaitMs);
    }
  }
}

Cgroups::Cgroups() {
  write_file(concat(kRoot, "/cgroup.subtree_control"), kControllers);
  make_cgroup(std::string{kParent});
  write_file(concat(kParent, "/cgroup.subtree_control"), kControllers);
  struct sysinfo system{};
  check(::sysinfo(&system), "sysinfo");
  write_file(concat(kParent, "/memory.max"),
             concat(std::max(system.freeram * system.mem_unit, 2 * kReserve) - kReserve));
}

Cgroup Cgroups::make() { return Cgroup{concat(kParent, '/', ++made_)}; }

}  // namespace thaw::init
