#include "vmm/jail/jail.h"

#include <grp.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "base/capabilities.h"
#include "base/error.h"
#include "base/units.h"
#include "vmm/jail/filter.h"
#include "vmm/pagemap.h"

namespace thaw {
namespace {

// Above the ranges that systemd and `useradd` give out, so that it owns nothing. A container may map only `nobody`.
constexpr uid_t kStranger = 0x7000'0000, kNobody = 65534;

void enter_namespaces() {
  check(::unshare(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS), "this host refuses them");
}

// Only in a mount namespace of our own. The host's mounts are detached, so that we keep none of them busy.
void empty_the_root() {
  constexpr const char* kAnyFolder = "/proc";
  check(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "this host refuses to unshare its mounts");
  check(::mount("empty", kAnyFolder, "tmpfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=0555"),
        "this host refuses to mount a tmpfs");
  check(::chdir(kAnyFolder), "chdir");
  if (::syscall(SYS_pivot_root, ".", ".") == 0) {
    check(::umount2(".", MNT_DETACH), "this host refuses to detach its mounts");
  } else {  // The root is an initramfs, which can only be covered.
    check(::mount(".", "/", nullptr, MS_MOVE, nullptr), "this host refuses to change the root");
    // NOLINTNEXTLINE(clang-analyzer-unix.Chroot): the working folder is the new root already.
    check(::chroot("."), "this host refuses to change the root");
  }
}

void leave_root() {
  if (::geteuid() != 0 && ::getuid() != 0) return;
  ::setgroups(0, nullptr);  // A user namespace may fix them.
  for (const auto id : {kStranger, kNobody}) {
    if (::setresgid(id, id, id) == 0 && ::setresuid(id, id, id) == 0) return;
  }
  throw_errno("root can become no other user here; run as an ordinary user in the kvm group");
}

// A file that is opened with CAP_SYS_ADMIN would go on showing physical addresses.
void open_pagemap_plainly() {
  const auto permitted = permitted_capabilities();
  check(set_capabilities(0, permitted, 0), "setting capabilities aside");
  open_pagemap();
  check(set_capabilities(permitted, permitted, 0), "taking capabilities up");
}

// Without CAP_SETPCAP the first call fails, and no_new_privs has to do.
void empty_bounding_set() {
  for (int capability = 0; ::prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;) ++capability;
}

void limit(int resource, rlim_t most) {
  rlimit value{};
  check(::getrlimit(resource, &value), "getrlimit");
  value.rlim_cur = value.rlim_max = std::min(value.rlim_cur, most);
  check(::setrlimit(resource, &value), "setrlimit");
}

std::size_t thread_stack_bytes() {
  pthread_attr_t defaults;
  std::size_t bytes = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &bytes);
  ::pthread_attr_destroy(&defaults);
  return bytes;
}

void install(std::span<const sock_filter> compiled) {
  std::vector program(compiled.begin(), compiled.end());
  for (auto& instruction : program) {
    if (instruction.k == kOwnProcess) instruction.k = static_cast<std::uint32_t>(::getpid());
  }
  const sock_fprog filter{.len = static_cast<unsigned short>(program.size()), .filter = program.data()};
  if (::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) != 0) {
    throw_errno("this host refuses the filter; use a kernel with CONFIG_SECCOMP_FILTER");
  }
}

}  // namespace

Jail::Jail(jail::Gaps launchers_gaps, bool is_required) : gaps_{std::move(launchers_gaps)}, is_required_{is_required} {
  open_pagemap_plainly();
  attempt(jail::kNamespaces, enter_namespaces);
  if (gaps_.contains(std::string{jail::kNamespaces})) {
    gaps_.emplace(jail::kEmptyRoot, "it needs the namespaces");
  } else {
    attempt(jail::kEmptyRoot, empty_the_root);
  }
  empty_bounding_set();
  attempt(jail::kUnprivileged, leave_root);
  check(set_capabilities(0, 0, 0), "dropping capabilities");
  check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "setting no_new_privs");
  if (gaps_.contains(std::string{jail::kEmptyRoot})) attempt(jail::kSeccomp, [] { install(kSetUpFilter); });
  check_required();
}

void Jail::seal(const Needs& needs) {
  limit(RLIMIT_AS, needs.memory_bytes + needs.threads * thread_stack_bytes() + 512 * kMiB);
  limit(RLIMIT_FSIZE, needs.memory_bytes + needs.disk_bytes + 16 * kMiB);
  limit(RLIMIT_NOFILE, kMostDescriptors);
  for (const int resource : {RLIMIT_CORE, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE}) limit(resource, 0);
  attempt(jail::kSeccomp, [] { install(kFilter); });
  check_required();
}

// A passing shortage is no reason to run with less.
void Jail::attempt(std::string_view layer, void (*build)()) {
  try {
    build();
  } catch (const std::system_error& error) {
    if (is_shortage(error.code().value())) throw;
    gaps_.emplace(layer, error.what());
  }
}

// This is no RequestError, which an owner would blame on the snapshot.
void Jail::check_required() const {
  if (is_required_ && !gaps_.empty()) throw HostError{jail::describe_refusal(gaps_)};
}

}  // namespace thaw
