#include "guest/init/forbidden_calls.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "base/error.h"

namespace thaw::init {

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

}  // namespace thaw::init
