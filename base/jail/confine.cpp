#include "base/jail/confine.h"

#include <grp.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <vector>

#include "base/capabilities.h"
#include "base/error.h"
#include "base/io.h"

namespace thaw::jail {
namespace {

// Above the ranges that systemd and `useradd` give out, so that it owns nothing. A container may map only `nobody`.
constexpr uid_t kStranger = 0x7000'0000, kNobody = 65534;

constexpr std::uint64_t kEveryAccess = (LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1;

}  // namespace

// The kernel's own files are the host's root's, in any namespace.
bool is_hosts_root() {
  struct stat kernels{};
  return ::geteuid() == 0 && (::stat("/proc/version", &kernels) < 0 || kernels.st_uid == 0);
}

bool leave_root(bool still_reads) {
  // Without CAP_SETPCAP the first call fails, and no_new_privs has to do.
  for (int capability = 0; ::prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;) ++capability;
  if (::geteuid() != 0 && ::getuid() != 0) return true;
  if (still_reads) {
    check(::prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0), "keeping capabilities");
  } else {
    ::setgroups(0, nullptr);  // A user namespace may fix them.
  }
  const auto group = ::getegid();
  for (const auto id : {kStranger, kNobody}) {
    if (::setresgid(id, id, id) < 0 || ::setresuid(id, id, id) < 0) continue;
    if (!still_reads) return true;
    // NFS and FUSE go by these ids, and not by capabilities.
    check(set_capabilities(permitted_capabilities(), permitted_capabilities(), 0), "taking capabilities up");
    ::setfsgid(group);
    ::setfsuid(0);
    return true;
  }
  return false;
}

void drop_privileges(bool still_reads) {
  std::uint32_t kept = 0;
  // Containers give root only the second.
  for (const int capability : {CAP_DAC_READ_SEARCH, CAP_DAC_OVERRIDE}) {
    if (still_reads && kept == 0) kept = permitted_capabilities() & CAP_TO_MASK(capability);
  }
  check(set_capabilities(kept, kept, 0), "dropping capabilities");
  check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "setting no_new_privs");
  // A handler that the kernel pipes core dumps to ignores every limit but this one. A hard limit of 0 cannot be raised.
  const rlimit no_core{.rlim_cur = 1, .rlim_max = 1};
  ::setrlimit(RLIMIT_CORE, &no_core);
}

void refuse_to_stay_root() {
  throw HostError{"root can become no other user here; allow CAP_SETUID and CAP_SETGID, or run as an ordinary user"};
}

void become_unprivileged(bool still_reads) {
  if (!leave_root(still_reads) && is_hosts_root()) refuse_to_stay_root();
  drop_privileges(still_reads);
}

bool limit_files_to(std::span<const int> readable) {
  const landlock_ruleset_attr handled{.handled_access_fs = kEveryAccess};
  const UniqueFd rules{static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0))};
  if (!rules && is_shortage(errno)) throw_errno("cannot use Landlock");
  if (!rules) return false;
  for (const int place : readable) {
    const auto access =
        LANDLOCK_ACCESS_FS_READ_FILE | (S_ISDIR(stat_of(place).st_mode) ? LANDLOCK_ACCESS_FS_READ_DIR : 0);
    const landlock_path_beneath_attr rule{.allowed_access = access, .parent_fd = place};
    check(::syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0), "cannot use Landlock");
  }
  check(::syscall(SYS_landlock_restrict_self, rules.get(), 0), "cannot use Landlock");
  return true;
}

void install_filter(std::span<const sock_filter> compiled) {
  std::vector program(compiled.begin(), compiled.end());
  for (auto& instruction : program) {
    if (instruction.k == kOwnProcess) instruction.k = static_cast<std::uint32_t>(::getpid());
  }
  const sock_fprog filter{.len = static_cast<unsigned short>(program.size()), .filter = program.data()};
  if (::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) != 0) {
    throw_errno("this host refuses a seccomp filter, and thaw runs nothing without; allow seccomp(2)");
  }
}

}  // namespace thaw::jail
