// clang-format off: the kernel's header needs the C library's first.
#include <sys/socket.h>
#include <linux/vm_sockets.h>
// clang-format on
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/io.h"
#include "base/unique_fd.h"
#include "base/units.h"
#include "guest/init/connection.h"

namespace thaw::init {
namespace {

// Puts this process, and so all that it starts, under a seccomp filter. A call that the filter names is held, and we
// are told: so the whole command can be ended, whichever of its processes made the call.
class ForbiddenCalls {
 public:
  explicit ForbiddenCalls(const std::string& program);

  int fd() const { return listener_.get(); }
  std::optional<pid_t> next_caller() const;

 private:
  UniqueFd listener_;
};

ForbiddenCalls::ForbiddenCalls(const std::string& program) {
  const sock_fprog filter{.len = static_cast<unsigned short>(program.size() / sizeof(sock_filter)),
                          .filter = reinterpret_cast<sock_filter*>(const_cast<char*>(program.data()))};
  // Without the second flag, the kernel would take the filter as a reason to slow speculation down.
  const auto listener = ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                                  SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter);
  listener_.reset(static_cast<int>(check(listener, "installing the seccomp filter")));
}

std::optional<pid_t> ForbiddenCalls::next_caller() const {
  seccomp_notif call{};
  if (::ioctl(fd(), SECCOMP_IOCTL_NOTIF_RECV, &call) < 0) return std::nullopt;
  return static_cast<pid_t>(call.pid);
}

UniqueFd vsock_socket(int flags) {
  return UniqueFd{check(::socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "making a vsock socket")};
}

int call_with_address(int (*call)(int, const sockaddr*, socklen_t), const UniqueFd& socket, unsigned cid) {
  sockaddr_vm address{};
  address.svm_family = AF_VSOCK;
  address.svm_cid = cid;
  address.svm_port = exec::kPort;
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

// SIGPIPE is blocked rather than ignored, because a command would inherit that.
UniqueFd take_child_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGCHLD);
  UniqueFd fd{check(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd")};
  ::sigaddset(&signals, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return fd;
}

class Server {
 public:
  explicit Server(const std::string& filter) : forbidden_calls_{filter} {
    check(call_with_address(::bind, listener_, VMADDR_CID_ANY), "binding the vsock port");
    check(::listen(listener_.get(), SOMAXCONN), "listen");
    dial();
  }

  [[noreturn]] void run() {
    Poller poller;
    while (true) {
      if (state_.freezer != nullptr) {
        state_.freezer->watch(poller);
        if (state_.freezer == nullptr) poller.go_round_again();
      } else {
        watch_all(poller);
      }
      poller.wait();
    }
  }

 private:
  // Commands come before jobs, since they may start or take one.
  void watch_all(Poller& poller) {
    poller.when_readable(child_signals_.get(), [this] { reap(); });
    poller.when_readable(listener_.get(), [this] { accept(); });
    poller.when_readable(forbidden_calls_.fd(), [this] {
      if (const auto caller = forbidden_calls_.next_caller()) state_.jobs.on_forbidden_call(*caller);
    });
    state_.background.remove_if([](const auto& operation) { return operation->finished(); });
    for (auto& connection : state_.connections) connection.watch(poller);
    for (const auto& operation : state_.background) {
      if (!operation->finished()) operation->watch(poller);
    }
    state_.jobs.watch(poller);
    state_.tunnels.watch(poller);

    const bool lost = dialled_ != nullptr && dialled_->closed();
    const bool dial_again = lost && dialled_->was_used();  // A host that only hangs up must not make us spin.
    if (lost) dialled_ = nullptr;
    state_.connections.remove_if([](const Connection& connection) { return connection.closed(); });
    if (dial_again) {
      dial();
      poller.go_round_again();  // The new connection has yet to register.
    }
  }

  // A host that does not listen can still connect to us. A busy one may take longer than the default two seconds.
  void dial() {
    auto socket = vsock_socket(0);
    const timeval timeout{.tv_sec = 60, .tv_usec = 0};
    ::setsockopt(socket.get(), AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, &timeout, sizeof timeout);
    const bool answered = call_with_address(::connect, socket, VMADDR_CID_HOST) == 0;
    dialled_ = answered ? &state_.connections.emplace_back(std::move(socket), state_) : nullptr;
  }

  // Only the host may give orders: a command that reached this port could ask to be root.
  void accept() {
    sockaddr_vm peer{};
    socklen_t size = sizeof peer;
    UniqueFd socket{::accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC)};
    if (socket && peer.svm_cid == VMADDR_CID_HOST) state_.connections.emplace_back(std::move(socket), state_);
  }

  // Orphans come here too.
  void reap() {
    signalfd_siginfo signal{};
    retry_interrupted([&] { return ::read(child_signals_.get(), &signal, sizeof signal); });
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
      state_.jobs.on_child_exit(pid, status);
    }
  }

  InitState state_;
  ForbiddenCalls forbidden_calls_;
  UniqueFd child_signals_ = take_child_signals();
  UniqueFd listener_ = vsock_socket(SOCK_NONBLOCK);
  Connection* dialled_ = nullptr;
};

}  // namespace
}  // namespace thaw::init

int main() {
  if (::getpid() != 1) {
    std::fputs("thaw-init: this is a guest's first process, and cannot be run by hand\n", stderr);
    return 125;
  }
  try {
    thaw::init::Server{thaw::read_file("/filter", thaw::kPageSize)}.run();
  } catch (const std::exception& error) {
    // Through the kernel's log, which reaches the console at once; the terminal driver would still be buffering.
    const auto line = thaw::concat("<0>thaw-init: ", error.what(), '\n');
    if (std::FILE* log = std::fopen("/dev/kmsg", "we")) {
      std::fputs(line.c_str(), log);
      std::fclose(log);
    }
  }
  return ::reboot(RB_AUTOBOOT);  // Once our own filter forbids this, the kernel's panic at our exit does the same.
}
