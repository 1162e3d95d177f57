#include <seccomp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>

// Writes the guest's seccomp filter to standard output. It runs at build time, so that no boot pays for it.
namespace {

// What replaces, extends or stops the kernel. No ordinary program so much as probes for these.
constexpr std::array kForbidden{SCMP_SYS(init_module), SCMP_SYS(finit_module),    SCMP_SYS(delete_module),
                                SCMP_SYS(kexec_load),  SCMP_SYS(kexec_file_load), SCMP_SYS(reboot)};

}  // namespace

int main() {
  auto* filter = ::seccomp_init(SCMP_ACT_ALLOW);
  // The level stands for the kernel's abilities, rather than for the build machine's.
  bool made = filter != nullptr && ::seccomp_api_set(5) == 0 && ::seccomp_arch_add(filter, SCMP_ARCH_X86) == 0 &&
              ::seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_ERRNO(ENOSYS)) == 0;
  for (const int call : kForbidden) made = made && ::seccomp_rule_add(filter, SCMP_ACT_NOTIFY, call, 0) == 0;
  made = made && ::seccomp_export_bpf(filter, STDOUT_FILENO) == 0;
  if (!made) std::fputs("compile-filter: libseccomp refused the filter\n", stderr);
  ::seccomp_release(filter);
  return made ? 0 : 1;
}
