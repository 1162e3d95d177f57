#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace thaw::net {

// One of IPv4 is kept as IPv6 maps it, so that both spellings of it are the same.
struct Address {
  // Only the usual notations.
  static std::optional<Address> parse(std::string_view text);
  static std::optional<Address> of(const sockaddr* address);

  bool is_four() const;
  std::string text() const;
  bool operator==(const Address&) const = default;

  std::array<std::uint8_t, 16> bytes{};
};

struct SocketAddress {
  SocketAddress() = default;  // For a call to fill in.
  SocketAddress(const Address& address, std::uint16_t port);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  std::uint16_t port() const;

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
};

struct Range {
  // ADDRESS[/BITS].
  static std::optional<Range> parse(std::string_view text);

  bool holds(const Address& address) const;
  bool holds(const Range& other) const { return other.bits >= bits && holds(other.first); }

  Address first;
  unsigned bits = 128;
};

}  // namespace thaw::net
