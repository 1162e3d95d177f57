#include "guest/init/process_slot.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <termios.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/clone.h"
#include "base/socket.h"

namespace thaw::init {
namespace {

constexpr int kCannotRun = 126, kNotFound = 127;

// A complaint has to fit in the pipe, which we cannot read while we wait for the child.
std::string shown(std::string_view name) { return printable(name.substr(0, 1024)); }

// The child may borrow our memory until its exec, so it must not allocate: all that it needs is made beforehand.
struct Plan {
  const exec::Exec& request;
  const Credentials& credentials;
  const Streams& streams;
  UniqueFd script;
  std::string folder_variable = "__thaw_folder=" + request.workdir;
  std::vector<char*> argv = pointers_to(request.argv), env = pointers_to(request.env);
  std::string shown_program = shown(request.argv.front()), shown_workdir = shown(request.workdir);
};

[[noreturn]] void give_up(int code, std::string_view subject, std::string_view cause) {
  const auto piece = [](std::string_view text) { return iovec{const_cast<char*>(text.data()), text.size()}; };
  const std::array line{piece("thaw: "), piece(subject), piece(": "), piece(cause), piece("\n")};
  retry_interrupted([&] { return ::writev(STDERR_FILENO, line.data(), line.size()); });
  ::_exit(code);
}

void require(long result, std::string_view subject) {
  if (result < 0) give_up(kCannotRun, subject, ::strerrordesc_np(errno));
}

[[noreturn]] void become(const Plan* plan) {
  const auto& [input, out, err, channel] = plan->streams;
  require(::dup2(input, STDIN_FILENO), "dup2");
  require(::dup2(out, STDOUT_FILENO), "dup2");
  require(::dup2(err, STDERR_FILENO), "dup2");
  if (channel >= 0) {
    require(::dup2(channel, exec::kChannelFd), "dup2");
    require(::fcntl(exec::kChannelFd, F_SETFD, 0), "fcntl");  // It may have had that number already.
  }
  if (plan->script) {
    require(::dup2(plan->script.get(), exec::kScriptFd), "dup2");
    require(::fcntl(exec::kScriptFd, F_SETFD, 0), "fcntl");
  }
  require(::setsid(), "setsid");
  if (plan->request.terminal) require(::ioctl(STDIN_FILENO, TIOCSCTTY, 0), "taking the terminal");
  // Leaving uid 0 drops every capability, which only `sudo` may bring back. It also makes the borrowed memory
  // undumpable, so that the user cannot trace this process into the init.
  const auto& [user, groups, may_gain_privilege] = plan->credentials;
  const auto [uid, gid] = user;
  if (!groups.empty()) require(::setgroups(groups.size(), groups.data()), "setgroups");
  require(::setresgid(gid, gid, gid), "setresgid");
  require(::setresuid(uid, uid, uid), "setresuid");
  if (!may_gain_privilege) require(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs");
  require(::chdir(plan->request.workdir.c_str()), plan->shown_workdir);
  if (plan->script) require(::chdir(exec::kScriptFolder), "chdir");
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);

  environ = const_cast<char**>(plan->env.data());  // So that the command's own PATH is searched.
  ::execvp(plan->argv.front(), plan->argv.data());
  if (errno != ENOENT) give_up(kCannotRun, plan->shown_program, ::strerrordesc_np(errno));
  const bool searched = plan->request.argv.front().find('/') == std::string::npos;
  give_up(kNotFound, plan->shown_program, searched ? "command not found" : ::strerrordesc_np(errno));
}

// A vfork spares copying our pages. Any other process could hold us in it by stopping or starving the child, so it is
// only for a guest in which nothing of the user's runs.
long fork_into(const Cgroup& cgroup, const Plan& plan, bool alone) {
  const clone_args arguments{.flags = CLONE_INTO_CGROUP | (alone ? CLONE_VM | CLONE_VFORK : 0),
                             .exit_signal = SIGCHLD,
                             .cgroup = static_cast<std::uint64_t>(cgroup.fd())};
  return clone_and_call(arguments, become, &plan);
}

void join(UniqueFd& reader, UniqueFd& writer) {
  Pipe pipe;
  reader = std::move(pipe.read_end);
  writer = std::move(pipe.write_end);
}

}  // namespace

pid_t spawn(const exec::Exec& request, const Credentials& credentials, const Cgroup& cgroup, const Streams& streams,
            bool alone) {
  if (request.argv.empty()) throw std::system_error{EINVAL, std::generic_category()};
  char** const own_environment = environ;
  Plan plan{.request = request, .credentials = credentials, .streams = streams};
  if (!request.script.empty()) {
    plan.script = memory_file(request.script);
    check(::fchmod(plan.script.get(), 0444), "fchmod");
    plan.env.insert(plan.env.begin(), plan.folder_variable.data());
  }
  const auto result = fork_into(cgroup, plan, alone);
  environ = own_environment;
  if (result < 0) throw std::system_error{static_cast<int>(-result), std::generic_category()};
  return static_cast<pid_t>(result);
}

ProcessSlot::ProcessSlot(Cgroups& cgroups) : cgroup{cgroups.make()} {
  join(theirs.input, ours.input);
  join(ours.out, theirs.out);
  join(ours.err, theirs.err);
  for (const auto* end : {&ours.input, &ours.out, &ours.err}) set_nonblocking(end->get());
}

void ProcessSlot::give_to(exec::User user) {
  if (std::exchange(owner, user) == user) return;
  for (const auto* end : {&theirs.input, &theirs.out, &theirs.err}) {
    check(::fchown(end->get(), user.uid, user.gid), "fchown");
  }
}

void ProcessSlot::add_channel() {
  SocketPair pair{SOCK_STREAM};
  set_nonblocking(pair.ours.get());
  ours.channel = std::move(pair.ours);
  theirs.channel = std::move(pair.theirs);
}

void ProcessSlot::use_terminal(exec::Resize size) {
  ours.out = open_file("/dev/pts/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK);
  check(::unlockpt(ours.out.get()), "unlockpt");
  theirs.out.reset(check(::ioctl(ours.out.get(), TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "opening a terminal"));
  check(::fchown(theirs.out.get(), owner.uid, static_cast<gid_t>(-1)), "fchown");
  termios mode{};
  check(::tcgetattr(theirs.out.get(), &mode), "tcgetattr");
  mode.c_iflag |= IUTF8;
  check(::tcsetattr(theirs.out.get(), TCSANOW, &mode), "tcsetattr");
  ours.input = duplicate(ours.out.get());
  ours.err.reset();
  theirs.input = duplicate(theirs.out.get());
  theirs.err = duplicate(theirs.out.get());
  is_terminal = true;
  resize(size);
}

void ProcessSlot::resize(exec::Resize size) const {
  const winsize window{.ws_row = size.rows, .ws_col = size.columns};
  if (is_terminal) ::ioctl(ours.out.get(), TIOCSWINSZ, &window);
}

void ProcessSlots::prepare() {
  if (!spare_) spare_.emplace(cgroups_).give_to(last_user_);
}

ProcessSlot ProcessSlots::take(exec::User user) {
  auto spare = std::exchange(spare_, std::nullopt);
  auto slot = spare ? std::move(*spare) : ProcessSlot{cgroups_};
  slot.give_to(last_user_ = user);
  return slot;
}

}  // namespace thaw::init
