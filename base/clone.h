#pragma once

#include <linux/sched.h>
#include <sys/syscall.h>

#include <cstdint>

namespace thaw {

// As clone3, for which the C library has no wrapper. The child calls `child`, which must not return; the parent gets
// its id, or minus the error. Only clone3 starts a process inside a cgroup, where moving it afterwards would wait for a
// grace period. Container runtimes refuse it, so the older call is made where that will do.
//
// With CLONE_VM and CLONE_VFORK, the child runs on our stack, below the red zone, while we stand still. It must then
// not allocate.
template <typename Plan>
long clone_and_call(const clone_args& arguments, void (*child)(Plan*), Plan* plan) {
  const bool is_new = (arguments.flags & CLONE_INTO_CGROUP) != 0;
  long result = is_new ? SYS_clone3 : SYS_clone;
  const auto first = is_new ? reinterpret_cast<std::uintptr_t>(&arguments) : arguments.flags | arguments.exit_signal;
  const std::uint64_t second = is_new ? sizeof arguments : 0;
  const struct {
    void (*function)(Plan*);
    Plan* argument;
  } call{child, plan};
  asm volatile(
      "syscall\n"
      "test %%rax, %%rax\n"
      "jnz 1f\n"
      "sub $128, %%rsp\n"
      "and $-16, %%rsp\n"
      "mov 8(%[call]), %%rdi\n"
      "call *(%[call])\n"
      "1:"
      : "+a"(result)
      : "D"(first), "S"(second), "d"(arguments.pidfd), [call] "b"(&call)
      : "rcx", "r11", "cc", "memory");
  return result;
}

}  // namespace thaw
