#pragma once

#include <cerrno>
#include <functional>
#include <stdexcept>
#include <system_error>

#include "base/text.h"

namespace thaw {

// A parser throws RequestError, since it does not know where its input came from. Whoever gives it a guest's bytes, or
// stored ones, turns that into the guest's or the host's error.

[[noreturn]] void throw_error(ErrorKind kind, const std::string& message, int error = EIO);

// Puts `context` in front of what `work` throws, and keeps whose fault that is.
void with_context(const std::string& context, const std::function<void()>& work);

// The library's messages name an argument as C++ does, between backticks. These name it as a front end's users do.
std::string with_field_names(std::string message);  // Of JSON and Python.
std::string with_flag_names(std::string message);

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

inline bool is_out_of_space(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

inline std::string describe_errno(int error) { return std::generic_category().message(error); }

}  // namespace thaw
