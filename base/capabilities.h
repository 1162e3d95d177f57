#pragma once

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

namespace thaw {

// Sets the calling thread's capabilities, each a mask of the first 32; it loses the others. Returns -1 on failure.
inline long set_capabilities(std::uint32_t effective, std::uint32_t permitted, std::uint32_t inheritable) {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, 2> sets{{{effective, permitted, inheritable}, {}}};
  return ::syscall(SYS_capset, &header, sets.data());
}

inline std::uint32_t permitted_capabilities() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, 2> sets{};
  ::syscall(SYS_capget, &header, sets.data());
  return sets.front().permitted;
}

}  // namespace thaw
