#include <fcntl.h>

#include "base/jail/allowlist.h"

// The packer's seccomp filters. It cannot connect, execute, start a process, or make or change a file that it does not
// hold. Any other call seems to be missing rather than kill it, since libarchive looks for the host's character sets.
namespace thaw::jail {
namespace {

Allowlist for_streams() {
  Allowlist allow;
  allow.heap();
  allow.itself();
  allow.calls({SCMP_SYS(read), SCMP_SYS(pread64), SCMP_SYS(write), SCMP_SYS(pwrite64), SCMP_SYS(ftruncate),
               SCMP_SYS(lseek), SCMP_SYS(fstat), SCMP_SYS(newfstatat), SCMP_SYS(close), SCMP_SYS(poll),
               SCMP_SYS(sendmsg), SCMP_SYS(futex), SCMP_SYS(sysinfo), SCMP_SYS(getrandom)});
  return allow;
}

Allowlist for_a_folder() {
  constexpr int kReading = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_PATH | O_DIRECTORY | O_NONBLOCK | O_NOCTTY;
  auto allow = for_streams();
  allow.rules.push_back({SCMP_SYS(openat), {has_only(2, kReading)}});
  allow.calls({SCMP_SYS(getdents64), SCMP_SYS(readlinkat), SCMP_SYS(statfs), SCMP_SYS(fstatfs)});
  allow.call_with(SCMP_SYS(fcntl), 1, {F_GETFL, F_SETFD});
  return allow;
}

std::vector<Filter> filters() {
  return {{"kStreamFilter", for_streams(), SCMP_ACT_ERRNO(ENOSYS)},
          {"kFolderFilter", for_a_folder(), SCMP_ACT_ERRNO(ENOSYS)}};
}

}  // namespace
}  // namespace thaw::jail

int main(int argc, char** argv) { return thaw::jail::write_filters(argc, argv, thaw::jail::filters); }
