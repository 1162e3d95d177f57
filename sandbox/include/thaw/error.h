#pragma once

#include <cerrno>
#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

// What the library throws, sorted by whose fault it is. Each is a `std::runtime_error`, whose text is one line with the
// cause and, where there is one, the remedy. The text names an argument of yours between backticks.
// Whatever becomes of a command is no error, but part of its result.
namespace thaw {

namespace detail {

// Joins strings and numbers into a message.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::integral<Part> && !std::same_as<Part, char>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

}  // namespace detail

// The caller's fault: an argument, or a file that one names, cannot be used.
class RequestError : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit RequestError(std::string_view first, const Parts&... rest)
      : std::runtime_error{detail::concat(first, rest...)} {}
};

// No sandbox or image has that id or name.
class NotFoundError : public RequestError {
 public:
  using RequestError::RequestError;
};

// The host's fault: KVM or a part of thaw is missing, stored data is damaged, or a system call has failed.
// `code()` has that call's errno, or else EIO.
class HostError : public std::system_error {
 public:
  template <typename... Parts>
  explicit HostError(std::string_view first, const Parts&... rest) : HostError{EIO, detail::concat(first, rest...)} {}
  HostError(int error, const std::string& message)
      : std::system_error{error, std::generic_category()}, message_{message} {}

  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

// The host is short of memory, disk space or descriptors. The same call may succeed later.
class CapacityError : public HostError {
 public:
  using HostError::HostError;
};

// The guest's fault: its VM has ended, does not answer, or has broken the protocol.
class GuestError : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit GuestError(std::string_view first, const Parts&... rest)
      : std::runtime_error{detail::concat(first, rest...)} {}
};

// A file or a port that the caller named was refused. `code()` has the errno, which tells its kind.
class FileError : public std::system_error {
 public:
  FileError(int error, const std::string& operation) : std::system_error{error, std::generic_category(), operation} {}
};

// The numbers are those of the C interface.
enum class ErrorKind : std::uint8_t { kHost = 0, kRequest = 1, kGuest = 2, kNotFound = 3, kCapacity = 4 };

// Of any exception from the library. One of the standard library's own counts as the host's.
ErrorKind kind_of(const std::exception& error);

}  // namespace thaw
