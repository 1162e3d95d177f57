#include "guest/init/spawn.h"

#include <grp.h>
#include <linux/sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <csignal>

namespace thaw::init {
namespace {

constexpr int kCannotRun = 126, kNotFound = 127;

[[noreturn]] void give_up(int code, std::string_view subject, std::string_view cause) {
  const auto line = concat("thaw: ", printable(subject), ": ", cause, '\n');
  retry_interrupted([&] { return ::write(STDERR_FILENO, line.data(), line.size()); });
  ::_exit(code);
}

void require(long result, std::string_view subject) {
  if (result < 0) give_up(kCannotRun, subject, describe_errno(errno));
}

[[noreturn]] void become(const exec::Exec& request, const std::array<int, 3>& streams, char** argv, char** env) {
  for (std::size_t number = 0; number < streams.size(); ++number) {
    require(::dup2(streams.at(number), static_cast<int>(number)), "dup2");
  }
  require(::setsid(), "setsid");
  // Leaving uid 0 drops every capability, and no set-uid program may bring one back.
  const auto [uid, gid] = request.user;
  require(::setgroups(0, nullptr), "setgroups");
  require(::setresgid(gid, gid, gid), "setresgid");
  require(::setresuid(uid, uid, uid), "setresuid");
  require(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs");
  require(::chdir(request.workdir.c_str()), request.workdir);
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);

  environ = env;  // So that the command's own PATH is searched.
  ::execvp(*argv, argv);
  const int error = errno;
  const bool searched = std::string_view{*argv}.find('/') == std::string_view::npos;
  if (error == ENOENT) give_up(kNotFound, *argv, searched ? "command not found" : describe_errno(error));
  give_up(kCannotRun, *argv, describe_errno(error));
}

}  // namespace

pid_t spawn(const exec::Exec& request, const Cgroup& cgroup, const std::array<int, 3>& streams) {
  if (request.argv.empty()) throw std::system_error{EINVAL, std::generic_category()};
  auto argv = pointers_to(request.argv), env = pointers_to(request.env);
  // Moving a process into a cgroup afterwards would wait for a grace period.
  clone_args arguments{};
  arguments.flags = CLONE_INTO_CGROUP;
  arguments.exit_signal = SIGCHLD;
  arguments.cgroup = static_cast<std::uint64_t>(cgroup.fd());
  const auto pid = check(::syscall(SYS_clone3, &arguments, sizeof arguments), "clone3");
  if (pid == 0) become(request, streams, argv.data(), env.data());
  return static_cast<pid_t>(pid);
}

}  // namespace thaw::init
