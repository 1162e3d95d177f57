#include "sandbox/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "base/error.h"

namespace thaw {
namespace {

constexpr int kFirstFreeFd = 3;

void require(int error, std::string_view operation) {
  if (error != 0) throw std::system_error{error, std::generic_category(), std::string{operation}};
}

class SpawnPlan {
 public:
  explicit SpawnPlan(ChildProcess::Group group) {
    ::posix_spawn_file_actions_init(&actions_);
    ::posix_spawnattr_init(&attributes_);
    sigset_t signals;
    ::sigemptyset(&signals);
    ::posix_spawnattr_setsigmask(&attributes_, &signals);
    ::posix_spawnattr_setflags(
        &attributes_, POSIX_SPAWN_SETSIGMASK | (group == ChildProcess::Group::kItsOwn ? POSIX_SPAWN_SETSID : 0));
  }
  SpawnPlan(const SpawnPlan&) = delete;
  SpawnPlan& operator=(const SpawnPlan&) = delete;
  ~SpawnPlan() {
    ::posix_spawnattr_destroy(&attributes_);
    ::posix_spawn_file_actions_destroy(&actions_);
  }

  // Packs the descriptors together from 3. In ascending order, none is written over before it has moved.
  void hand_over(std::vector<Argument>& arguments) {
    std::vector<Argument*> with_fd;
    for (auto& argument : arguments) {
      if (argument.fd < 0) continue;
      if (argument.fd < kFirstFreeFd) {
        argument.fd = lifted_.emplace_back(check(::fcntl(argument.fd, F_DUPFD_CLOEXEC, kFirstFreeFd), "dup")).get();
      }
      with_fd.push_back(&argument);
    }
    std::ranges::sort(with_fd, {}, &Argument::fd);
    int next = kFirstFreeFd;
    for (auto* argument : with_fd) {
      require(::posix_spawn_file_actions_adddup2(&actions_, argument->fd, next), "passing a descriptor");
      argument->text += concat(next++);
    }
    require(::posix_spawn_file_actions_addclosefrom_np(&actions_, next), "closing descriptors");
    require(::posix_spawn_file_actions_addopen(&actions_, STDIN_FILENO, "/dev/null", O_RDWR, 0), "/dev/null");
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      require(::posix_spawn_file_actions_adddup2(&actions_, STDIN_FILENO, stream), "/dev/null");
    }
  }

  pid_t spawn(const std::string& program, std::vector<Argument>& arguments) const {
    std::vector<std::string> words{program};
    for (auto& argument : arguments) words.push_back(std::move(argument.text));
    const auto argv = pointers_to(words);
    std::array<char*, 1> no_environment{};
    pid_t pid = 0;
    require(::posix_spawn(&pid, program.c_str(), &actions_, &attributes_, argv.data(), no_environment.data()),
            concat("cannot start ", quote(program)));
    return pid;
  }

 private:
  posix_spawn_file_actions_t actions_{};
  posix_spawnattr_t attributes_{};
  std::vector<UniqueFd> lifted_;
};

siginfo_t wait_for(const UniqueFd& pidfd, int flags) {
  siginfo_t info{};
  retry_interrupted([&] { return ::waitid(P_PIDFD, static_cast<id_t>(pidfd.get()), &info, WEXITED | flags); });
  return info;
}

}  // namespace

// By descriptor, since an embedder that reaps its children could free the number for another process.
ChildProcess::ChildProcess(const std::string& program, std::vector<Argument> arguments, Group group) {
  SpawnPlan plan{group};
  plan.hand_over(arguments);
  pid_ = plan.spawn(program, arguments);
  pidfd_.reset(static_cast<int>(::syscall(SYS_pidfd_open, pid_, 0)));
  if (pidfd_ || errno == ESRCH) return;
  const int error = errno;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
  require(error, concat("watching ", quote(program)));
}

ChildProcess::~ChildProcess() {
  kill();
  wait_for(pidfd_, 0);
}

void ChildProcess::kill() const { ::syscall(SYS_pidfd_send_signal, pidfd_.get(), SIGKILL, nullptr, 0); }

// An embedder that reaps its children leaves us nothing to go by.
bool ChildProcess::failed() const {
  const auto info = wait_for(pidfd_, WNOWAIT);
  return info.si_pid != 0 && (info.si_code != CLD_EXITED || info.si_status != 0);
}

std::string ChildProcess::describe_end() const {
  const auto info = wait_for(pidfd_, WNOWAIT);
  if (info.si_pid == 0) return "ended";
  return concat(info.si_code == CLD_EXITED ? "exited with code " : "was killed by signal ", info.si_status);
}

}  // namespace thaw
