#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/codec.h"
#include "base/socket.h"
#include "base/timeline.h"

// Requests and replies between thaw's processes: the monitor, the keeper, the proxy and the packer speak this.
//
// A message is one datagram of a SOCK_SEQPACKET socket: a type byte and the encoded fields, with any descriptors
// beside it. Each protocol numbers its own types, and all have Done and Failed. Requests are answered in order, so
// threads that share a socket hold a lock from a request to its reply.
namespace thaw::rpc {

template <auto Which>
struct Empty {
  static constexpr auto kType = Which;
  void fields(auto& /*codec*/) {}
};

using Done = Empty<std::uint8_t{2}>;

struct Failed {
  static constexpr std::uint8_t kType = 3;
  ErrorKind kind = ErrorKind::kHost;
  std::string message;

  void fields(auto& codec) { codec(kind, message); }

  static Failed of(const std::exception& error);
  [[noreturn]] void raise() const;
};

// Any number of these may come ahead of a slow request's reply, where a protocol says so.
struct Progress {
  static constexpr std::uint8_t kType = 254;
  std::string step;

  void fields(auto& codec) { codec(step); }
};

template <typename Body>
std::string pack(const Body& body) {
  return encode(Body::kType, body);
}

// These throw RequestError for a message that is malformed, or of another type.
struct Message : Datagram {
  template <typename Type>
  Type type() const {
    return decode<Type>(std::string_view{data}.substr(0, 1));
  }

  template <typename Body>
  bool is() const {
    return type<std::uint8_t>() == static_cast<std::uint8_t>(Body::kType);
  }

  template <typename Body>
  Body as() const {
    if (!is<Body>()) throw RequestError{"a message of an unexpected type"};
    return decode<Body>(std::string_view{data}.substr(1));
  }

  // Throws the peer's own error, if that has come in the reply's place.
  template <typename Body>
  Body as_reply() const {
    if (is<Failed>()) as<Failed>().raise();
    return as<Body>();
  }

  int fd(std::size_t index) const;
};

// One that is too large for a datagram travels in a file. Both return false if the peer has gone.
bool send_packed(int socket, const std::string& packed, std::span<const int> fds);
bool send(int socket, const auto& body, std::span<const int> fds = {}) { return send_packed(socket, pack(body), fds); }

// A peer that may be hostile is held to a datagram.
enum class Size { kDatagram, kAny };

// Returns none if the peer has gone, or has said nothing by the deadline.
std::optional<Message> receive(int socket, Size size, Clock::time_point deadline = Clock::time_point::max());

}  // namespace thaw::rpc
