#include "tests/support/fault_injection.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "base/error.h"
#include "base/io.h"

namespace thaw::test {
namespace {

using Call = __ptrace_syscall_info;

pid_t start_child(const std::function<void()>& work) {
  std::fflush(nullptr);
  const pid_t child = check(::fork(), "fork");
  if (child != 0) return child;
  try {
    work();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  std::fflush(nullptr);
  ::_exit(::testing::Test::HasFailure() ? 1 : 0);
}

int wait_for(pid_t child) {
  int status = 0;
  check(::waitpid(child, &status, 0), "waitpid");
  return status;
}

// Asks `may_go_on` before each system call. Returns whether it had the child killed.
bool trace(const std::function<void()>& work, const std::function<bool(pid_t, const Call&)>& may_go_on) {
  const pid_t child = start_child([&] {
    check(::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr), "ptrace");
    ::kill(::getpid(), SIGSTOP);
    work();
  });
  int status = wait_for(child);
  ::ptrace(PTRACE_SETOPTIONS, child, nullptr, std::uintptr_t{PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL});
  for (; WIFSTOPPED(status); status = wait_for(child)) {
    const bool is_ours = WSTOPSIG(status) == SIGSTOP || (WSTOPSIG(status) & ~0x80) == SIGTRAP;
    Call call{};
    check(::ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call), "ptrace");
    if (call.op == PTRACE_SYSCALL_INFO_ENTRY && !may_go_on(child, call)) {
      ::kill(child, SIGKILL);
      wait_for(child);
      return true;
    }
    check(::ptrace(PTRACE_SYSCALL, child, nullptr, std::intptr_t{is_ours ? 0 : WSTOPSIG(status)}), "ptrace");
  }
  EXPECT_EQ(status, 0);
  return false;
}

// How often these come varies from run to run, with the allocator's state and with random names.
bool changes_no_file(const Call& call) {
  constexpr std::array kHarmless{SYS_mmap,       SYS_munmap,     SYS_mremap,        SYS_mprotect, SYS_madvise,
                                 SYS_brk,        SYS_getrandom,  SYS_clock_gettime, SYS_futex,    SYS_read,
                                 SYS_pread64,    SYS_lseek,      SYS_close,         SYS_fcntl,    SYS_fstat,
                                 SYS_newfstatat, SYS_getdents64, SYS_readlink};
  if (call.entry.nr == SYS_openat) return (call.entry.args[2] & (O_CREAT | O_TRUNC)) == 0;
  return std::ranges::count(kHarmless, static_cast<int>(call.entry.nr)) != 0;
}

void enter_new_namespace(int kind) {
  if (::unshare(kind) == 0) return;
  const auto user = ::geteuid(), group = ::getegid();
  check(::unshare(CLONE_NEWUSER | kind), "making a user namespace");
  write_file("/proc/self/setgroups", "deny");
  write_file("/proc/self/uid_map", concat(user, ' ', user, " 1"));
  write_file("/proc/self/gid_map", concat(group, ' ', group, " 1"));
}

struct statvfs usage_of(const std::string& path) {
  struct statvfs usage{};
  check(::statvfs(path.c_str(), &usage), "statvfs");
  return usage;
}

}  // namespace

bool killed_before_call(unsigned nth, const std::function<void()>& work) {
  return trace(work, [&](pid_t, const Call& call) { return changes_no_file(call) || nth-- > 0; });
}

bool killed_when(const std::function<bool()>& condition, const std::vector<std::string>& argv) {
  const auto words = pointers_to(argv);
  return trace([&] { check(::execvp(words[0], words.data()), "exec"); },
               [&](pid_t, const Call&) { return !condition(); });
}

std::vector<std::string> flushes_and_renames(const std::function<void()>& work) {
  std::vector<std::string> steps;
  trace(work, [&](pid_t child, const Call& call) {
    if (call.entry.nr == SYS_rename) steps.emplace_back("rename");
    if (call.entry.nr == SYS_fsync) {
      steps.push_back("flush " +
                      std::filesystem::read_symlink(concat("/proc/", child, "/fd/", call.entry.args[0])).string());
    }
    return true;
  });
  return steps;
}

void with_only_loopback(const std::function<void()>& test) {
  const auto child = start_child([&] {
    enter_new_namespace(CLONE_NEWNET);
    const UniqueFd socket{::socket(AF_INET, SOCK_DGRAM, 0)};
    ifreq request{.ifr_ifrn = {"lo"}};
    request.ifr_flags = IFF_UP;
    check(::ioctl(socket.get(), SIOCSIFFLAGS, &request), "bringing loopback up");
    test();
  });
  EXPECT_EQ(wait_for(child), 0);
}

void SmallDisk::mounted_at(const std::string& path, const std::function<void(const SmallDisk&)>& test,
                           const std::string& size) {
  const auto plenty = concat("size=", size, ",nr_inodes=1000");
  const auto child = start_child([&] {
    enter_new_namespace(CLONE_NEWNS);
    check(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "making the mounts private");
    check(::mount("tmpfs", path.c_str(), "tmpfs", 0, concat("mode=700,", plenty).c_str()), "mounting a tmpfs");
    test(SmallDisk{path, plenty});
  });
  EXPECT_EQ(wait_for(child), 0);
}

void SmallDisk::remount(const std::string& options) const {
  check(::mount(nullptr, path_.c_str(), nullptr, MS_REMOUNT, options.c_str()), "remounting with ", options);
}

void SmallDisk::leave_pages(std::uint64_t count) const {
  const auto usage = usage_of(path_);
  remount(concat("nr_blocks=", usage.f_blocks - usage.f_bfree + count));
}

void SmallDisk::leave_files(std::uint64_t count) const {
  const auto usage = usage_of(path_);
  remount(concat("nr_inodes=", usage.f_files - usage.f_ffree + count));
}

void SmallDisk::leave_plenty() const { remount(plenty_); }

}  // namespace thaw::test
