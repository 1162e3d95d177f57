#pragma once

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/text.h"

namespace thaw {

// Input that cannot be used. The message is one line, and names the cause.
class BadInput : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit BadInput(std::string_view first, const Parts&... rest) : std::runtime_error{concat(first, rest...)} {}
};

// The host's failure. Where it has run out of something, the message begins with that and its remedy.
[[noreturn]] void throw_system_error(int error, const std::string& operation);

// The same, from `errno`.
template <typename... Parts>
[[noreturn]] void throw_errno(const Parts&... operation) {
  const int error = errno;
  throw_system_error(error, concat(operation...));
}

// Passes a system call's result through, unless it is a failure.
template <std::signed_integral Result, typename... Parts>
Result check(Result result, const Parts&... operation) {
  if (result < 0) throw_errno(operation...);
  return result;
}

auto retry_interrupted(const auto& call) {
  while (true) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

// Whether the host has run out of something, as opposed to refusing.
inline bool is_shortage(int error) { return error == ENOMEM || error == EMFILE || error == ENFILE || error == EAGAIN; }

inline std::string describe_errno(int error) { return std::generic_category().message(error); }

}  // namespace thaw
