#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/jail/allowlist.h"

// The proxy's seccomp filter. It cannot execute, start a process, signal or trace another, or write a file. It has no
// Unix sockets but its own, since those of its user's other programs would lead out of any jail.
//
// Any other call seems to be missing rather than kill it, since the host's own C library and its modules look names up.
namespace thaw::jail {
namespace {

std::vector<Filter> filters() {
  Allowlist allow;
  allow.itself();
  allow.calls(
      {SCMP_SYS(brk), SCMP_SYS(mmap), SCMP_SYS(mprotect), SCMP_SYS(mremap), SCMP_SYS(munmap), SCMP_SYS(madvise)});

  allow.rules.push_back({SCMP_SYS(clone), {{0, SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD}}});
  allow.calls({SCMP_SYS(rseq), SCMP_SYS(set_robust_list), SCMP_SYS(futex), SCMP_SYS(clock_nanosleep), SCMP_SYS(exit)});

  allow.call_with(SCMP_SYS(socket), 0, {AF_INET, AF_INET6});
  allow.rules.push_back({SCMP_SYS(socket), {is(0, AF_NETLINK), is(2, NETLINK_ROUTE)}});  // For the host's addresses.
  allow.call_with(SCMP_SYS(socketpair), 1, {SOCK_STREAM | SOCK_CLOEXEC});
  allow.calls({SCMP_SYS(connect), SCMP_SYS(bind), SCMP_SYS(accept4), SCMP_SYS(shutdown), SCMP_SYS(close),
               SCMP_SYS(getsockname), SCMP_SYS(getpeername), SCMP_SYS(getsockopt), SCMP_SYS(setsockopt),
               SCMP_SYS(sendto), SCMP_SYS(sendmsg), SCMP_SYS(sendmmsg), SCMP_SYS(recvfrom), SCMP_SYS(recvmsg),
               SCMP_SYS(read), SCMP_SYS(write), SCMP_SYS(writev), SCMP_SYS(poll), SCMP_SYS(ppoll)});
  allow.ioctls({FIONREAD, FIONBIO});
  allow.call_with(SCMP_SYS(fcntl), 1, {F_GETFL, F_SETFL, F_SETFD, F_ADD_SEALS});

  // The resolver's files and modules, and a long answer to its owner.
  allow.rules.push_back({SCMP_SYS(openat), {has_only(2, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)}});
  allow.calls({SCMP_SYS(fstat), SCMP_SYS(newfstatat), SCMP_SYS(lseek), SCMP_SYS(pread64), SCMP_SYS(uname),
               SCMP_SYS(getrandom), SCMP_SYS(sysinfo), SCMP_SYS(memfd_create), SCMP_SYS(pwrite64)});
  return {{"kProxyFilter", allow, SCMP_ACT_ERRNO(ENOSYS)}};
}

}  // namespace
}  // namespace thaw::jail

int main(int argc, char** argv) { return thaw::jail::write_filters(argc, argv, thaw::jail::filters); }
