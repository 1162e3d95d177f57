#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "base/error.h"
#include "base/io.h"
#include "vmm/jail/filter.h"
#include "vmm/kvm/api.h"
#include "vmm/linux_api.h"

// `compile-monitor-filter FILE` writes the C++ source of the monitor's seccomp filters. Once its guest runs, any call
// that is not listed here kills it. So it cannot open, connect, execute, map code, or make a thread or a process.
namespace thaw {
namespace {

struct Rule {
  int call;
  std::vector<scmp_arg_cmp> conditions;
};

// The kernel reads only the lower half of these arguments.
scmp_arg_cmp is(unsigned argument, std::uint64_t value) { return {argument, SCMP_CMP_MASKED_EQ, 0xffff'ffff, value}; }
scmp_arg_cmp has_only(unsigned argument, std::uint32_t bits) { return {argument, SCMP_CMP_MASKED_EQ, ~bits, 0}; }

class Allowlist {
 public:
  void calls(std::initializer_list<int> list) {
    for (const int call : list) rules.push_back({call, {}});
  }
  void call_with(int call, unsigned argument, std::initializer_list<std::uint64_t> values) {
    for (const auto value : values) rules.push_back({call, {is(argument, value)}});
  }
  void ioctls(std::initializer_list<std::uint64_t> requests) { call_with(SCMP_SYS(ioctl), 1, requests); }

  std::vector<Rule> rules;
};

Allowlist while_running() {
  Allowlist allow;
  // Running the guest, and interrupting it.
  allow.ioctls({KVM_RUN, KVM_SIGNAL_MSI});
  // Saving it. No request that sets state or memory is left.
  allow.ioctls({KVM_GET_MP_STATE, KVM_GET_REGS, KVM_GET_SREGS, KVM_GET_XSAVE, KVM_GET_XSAVE2, KVM_GET_XCRS,
                KVM_GET_DEBUGREGS, KVM_GET_LAPIC, KVM_GET_MSRS, KVM_GET_VCPU_EVENTS, KVM_GET_CLOCK, PAGEMAP_SCAN});
  allow.calls({SCMP_SYS(ftruncate)});
  allow.call_with(SCMP_SYS(madvise), 2, {MADV_HUGEPAGE, kMadviseCollapse});

  // Disks. Space can be given back, but not reserved.
  allow.calls({SCMP_SYS(pread64), SCMP_SYS(pwrite64), SCMP_SYS(preadv), SCMP_SYS(pwritev), SCMP_SYS(fdatasync)});
  allow.call_with(SCMP_SYS(fallocate), 1, {FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE});

  // The sockets that it is handed, and the event loop.
  allow.calls({SCMP_SYS(read), SCMP_SYS(write), SCMP_SYS(writev), SCMP_SYS(recvmsg), SCMP_SYS(sendmsg),
               SCMP_SYS(sendto), SCMP_SYS(shutdown), SCMP_SYS(close), SCMP_SYS(poll), SCMP_SYS(epoll_wait),
               SCMP_SYS(epoll_ctl)});
  allow.ioctls({FIONBIO});

  // The heap.
  allow.calls({SCMP_SYS(brk), SCMP_SYS(mremap), SCMP_SYS(munmap)});
  for (const int flags : {MAP_PRIVATE | MAP_ANONYMOUS, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE}) {
    allow.rules.push_back(
        {SCMP_SYS(mmap), {has_only(2, PROT_READ | PROT_WRITE), is(3, static_cast<std::uint32_t>(flags))}});
  }

  // Threads: those that are still starting, their locks, and the signal that stops a vCPU or aborts.
  // None may end alone: without its first thread, a process hides its descriptors from its owner.
  allow.calls({SCMP_SYS(rseq), SCMP_SYS(set_robust_list), SCMP_SYS(rt_sigprocmask), SCMP_SYS(rt_sigaction),
               SCMP_SYS(rt_sigreturn), SCMP_SYS(restart_syscall), SCMP_SYS(getpid), SCMP_SYS(gettid),
               SCMP_SYS(clock_gettime), SCMP_SYS(exit_group)});
  allow.call_with(SCMP_SYS(futex), 1,
                  {FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE, FUTEX_WAIT_BITSET_PRIVATE | FUTEX_CLOCK_REALTIME});
  allow.call_with(SCMP_SYS(tgkill), 0, {kOwnProcess});
  return allow;
}

// Still nothing that takes a path or an address, or that reaches another process.
Allowlist while_setting_up() {
  auto allow = while_running();
  const auto widened = {SCMP_SYS(ioctl), SCMP_SYS(madvise), SCMP_SYS(mmap)};
  std::erase_if(allow.rules, [&](const Rule& rule) { return std::ranges::count(widened, rule.call) != 0; });
  allow.calls({SCMP_SYS(ioctl), SCMP_SYS(madvise), SCMP_SYS(lseek), SCMP_SYS(getrusage), SCMP_SYS(getrandom),
               SCMP_SYS(userfaultfd), SCMP_SYS(epoll_create1), SCMP_SYS(eventfd2), SCMP_SYS(timerfd_create),
               SCMP_SYS(seccomp), SCMP_SYS(exit)});
  for (const int call : {SCMP_SYS(mmap), SCMP_SYS(mprotect)}) {
    allow.rules.push_back({call, {has_only(2, PROT_READ | PROT_WRITE)}});
  }
  allow.rules.push_back({SCMP_SYS(clone), {{0, SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD}}});
  allow.call_with(SCMP_SYS(fcntl), 1, {F_DUPFD_CLOEXEC, F_SETFD, F_SETFL});
  allow.call_with(SCMP_SYS(prlimit64), 0, {0});
  allow.call_with(SCMP_SYS(prctl), 0, {PR_SET_PDEATHSIG});
  return allow;
}

void require(int result) {
  if (result < 0) throw std::system_error{-result, std::generic_category(), "libseccomp refused the filter"};
}

std::string compile(std::string_view name, const Allowlist& allowed, std::uint32_t otherwise) {
  require(::seccomp_api_set(5));  // For the kernels that we run on, rather than for the build machine's.
  auto* filter = ::seccomp_init(otherwise);
  require(::seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS));
  // As a binary tree, since the kernel tries the filter on every call's number when it is installed.
  require(::seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2));
  for (const auto& [call, conditions] : allowed.rules) {
    const auto count = static_cast<unsigned>(conditions.size());
    require(::seccomp_rule_add_exact_array(filter, SCMP_ACT_ALLOW, call, count, conditions.data()));
  }
  const auto file = memory_file();
  require(::seccomp_export_bpf(filter, file.get()));
  ::seccomp_release(filter);

  std::vector<sock_filter> program(file_size(file.get()) / sizeof(sock_filter));
  read_at(file.get(), std::as_writable_bytes(std::span{program}), 0);
  auto source = concat("constexpr sock_filter ", name, "Program[] = {\n");
  for (const auto& [code, if_true, if_false, k] : program)
    source += concat('{', code, ',', if_true, ',', if_false, ',', k, "U},\n");
  return concat(source, "};\nconstinit const std::span<const sock_filter> thaw::", name, '{', name, "Program};\n");
}

// At set-up, the C library falls back from a call that seems to be missing, such as clone3.
std::string both_filters() {
  return "#include \"vmm/jail/filter.h\"\n" + compile("kFilter", while_running(), SCMP_ACT_KILL_PROCESS) +
         compile("kSetUpFilter", while_setting_up(), SCMP_ACT_ERRNO(ENOSYS));
}

}  // namespace
}  // namespace thaw

int main(int argc, char** argv) {
  try {
    thaw::write_file(argc == 2 ? argv[1] : "", thaw::both_filters(), 0644);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "compile-monitor-filter: %s\n", error.what());
    return 1;
  }
}
