#pragma once

#include <seccomp.h>
#include <sys/mman.h>

#include <cstdio>
#include <vector>

#include "base/error.h"
#include "base/io.h"
#include "base/jail/confine.h"

// For the programs that write seccomp filters as C++ source, at build time. See `thaw_filters` in CMakeLists.txt.
namespace thaw::jail {

struct Rule {
  int call;
  std::vector<scmp_arg_cmp> conditions;
};

// The kernel reads only the lower half of these arguments.
inline scmp_arg_cmp is(unsigned argument, std::uint64_t value) {
  return {argument, SCMP_CMP_MASKED_EQ, 0xffff'ffff, value};
}
inline scmp_arg_cmp has_only(unsigned argument, std::uint32_t bits) { return {argument, SCMP_CMP_MASKED_EQ, ~bits, 0}; }

struct Allowlist {
  void calls(std::initializer_list<int> list) {
    for (const int call : list) rules.push_back({call, {}});
  }
  void call_with(int call, unsigned argument, std::initializer_list<std::uint64_t> values) {
    for (const auto value : values) rules.push_back({call, {is(argument, value)}});
  }
  void ioctls(std::initializer_list<std::uint64_t> requests) { call_with(SCMP_SYS(ioctl), 1, requests); }

  void heap() {
    calls({SCMP_SYS(brk), SCMP_SYS(mremap), SCMP_SYS(munmap)});
    for (const int flags : {MAP_PRIVATE | MAP_ANONYMOUS, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE}) {
      rules.push_back(
          {SCMP_SYS(mmap), {has_only(2, PROT_READ | PROT_WRITE), is(3, static_cast<std::uint32_t>(flags))}});
    }
  }

  // Signals to itself, as for an abort; the clock; and the end.
  void itself() {
    calls({SCMP_SYS(rt_sigprocmask), SCMP_SYS(rt_sigaction), SCMP_SYS(rt_sigreturn), SCMP_SYS(restart_syscall),
           SCMP_SYS(getpid), SCMP_SYS(gettid), SCMP_SYS(clock_gettime), SCMP_SYS(exit_group)});
    call_with(SCMP_SYS(tgkill), 0, {kOwnProcess});
  }

  std::vector<Rule> rules;
};

struct Filter {
  std::string_view name;  // Of a `std::span<const sock_filter>` in the namespace thaw.
  Allowlist allowed;
  std::uint32_t otherwise = SCMP_ACT_KILL_PROCESS;
};

inline std::string source_of(const Filter& wanted) {
  const auto require = [](int result) {
    if (result < 0) throw std::system_error{-result, std::generic_category(), "libseccomp refused the filter"};
  };
  require(::seccomp_api_set(5));  // For the kernels that we run on, rather than for the build machine's.
  auto* filter = ::seccomp_init(wanted.otherwise);
  require(::seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS));
  // As a binary tree, since the kernel tries the filter on every call's number when it is installed.
  require(::seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2));
  for (const auto& [call, conditions] : wanted.allowed.rules) {
    const auto count = static_cast<unsigned>(conditions.size());
    require(::seccomp_rule_add_exact_array(filter, SCMP_ACT_ALLOW, call, count, conditions.data()));
  }
  const auto file = memory_file();
  require(::seccomp_export_bpf(filter, file.get()));
  ::seccomp_release(filter);

  std::vector<sock_filter> program(file_size(file.get()) / sizeof(sock_filter));
  read_at(file.get(), std::as_writable_bytes(std::span{program}), 0);
  const auto name = wanted.name;
  auto source = concat("constexpr sock_filter ", name, "Program[] = {\n");
  for (const auto& [code, if_true, if_false, k] : program)
    source += concat('{', code, ',', if_true, ',', if_false, ',', k, "U},\n");
  return concat(source, "};\nextern constinit const std::span<const sock_filter> ", name, '{', name, "Program};\n");
}

// The whole of such a program, whose one argument is the file to write.
inline int write_filters(int argc, char** argv, std::vector<Filter> (*list)()) {
  try {
    const auto filters = joined(list(), "", source_of);
    write_file(argc == 2 ? argv[1] : "", concat("#include \"base/jail/confine.h\"\nnamespace thaw {\n", filters, "}\n"),
               0644);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
  }
}

}  // namespace thaw::jail
