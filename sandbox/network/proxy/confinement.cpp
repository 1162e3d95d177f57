#include "sandbox/network/proxy/confinement.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/error.h"
#include "base/unique_fd.h"

namespace thaw::net {
namespace {

constexpr uid_t kNobody = 65534;
constexpr std::uint64_t kEveryAccess = (LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1;

void keep_to_the_resolvers_files() {
  const landlock_ruleset_attr handled{.handled_access_fs = kEveryAccess};
  const UniqueFd rules{static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0))};
  if (!rules) return;
  // The first may be a link to anywhere.
  for (const char* path :
       {"/etc/resolv.conf", "/etc", "/usr", "/lib", "/lib64", "/run/systemd/resolve", "/nix/store"}) {
    const UniqueFd place{::open(path, O_PATH | O_CLOEXEC)};
    const landlock_path_beneath_attr rule{.allowed_access = LANDLOCK_ACCESS_FS_READ_FILE, .parent_fd = place.get()};
    if (place) ::syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
  }
  check(::syscall(SYS_landlock_restrict_self, rules.get(), 0), "confining the proxy");
}

}  // namespace

void confine() {
  check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  keep_to_the_resolvers_files();
  // The root of a user namespace may have no other user to become.
  if (::geteuid() == 0 && ::setgroups(0, nullptr) == 0 && ::setgid(kNobody) == 0) check(::setuid(kNobody), "setuid");
}

}  // namespace thaw::net
