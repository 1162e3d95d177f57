#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/network.h"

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
  SocketAddress(const Address& address, std::uint16_t port);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

struct Range {
  // ADDRESS[/BITS].
  static std::optional<Range> parse(std::string_view text);

  bool holds(const Address& address) const;
  bool holds(const Range& other) const { return other.bits >= bits && holds(other.first); }

  Address first;
  unsigned bits = 128;
};

// Where a connection is to go.
struct Target {
  // HOST[:PORT], with brackets around an IPv6 address that has a port. The host is in lower case, and not checked.
  static std::optional<Target> split(std::string_view text, std::uint16_t usual_port = 0);

  bool has_valid_host() const;
  std::string text() const;

  std::string host;
  std::uint16_t port = 0;
};

std::optional<std::uint16_t> parse_port(std::string_view text);  // From 1.

class Rule {
 public:
  // Throws RequestError.
  explicit Rule(std::string_view text);

  // Without an address, only by the target's name.
  bool matches(const Target& target, const std::optional<Address>& address) const;
  // Whether it matches the address, and is about no address outside `block`.
  bool singles_out(const Target& target, const Address& address, const Range& block) const;
  // Whether it is about this host and not much else, at whichever port.
  bool mentions(const std::string& host) const;
  bool is_any() const { return name_ == "*"; }
  bool is_range() const { return range_.has_value(); }

 private:
  bool has_port(std::uint16_t port) const { return port_ == 0 || port_ == port; }

  std::string name_;  // Or a pattern. Empty for a range.
  std::optional<Range> range_;
  std::uint16_t port_ = 0;
};

// Decides which connections a guest may have. It makes none, and looks nothing up.
// Each question's answer is why not, or else nothing.
class Policy {
 public:
  // The host's own addresses count as private. Throws RequestError.
  explicit Policy(const Network& network, std::vector<Address> own = {});

  // Comes first, since even the look-up of a name would carry data out.
  std::optional<std::string> refuse_name(const Target& target) const;
  // For an address of a target that has passed. Without one, for a name that only an upstream proxy can look up.
  std::optional<std::string> refuse_address(const Target& target, const std::optional<Address>& address) const;

  // The guest's names for its own loopback, less those that a rule takes for the host's.
  std::vector<std::string> names_kept_by_guest() const;

 private:
  std::optional<std::string> refuse_special(const Target& target, const Address& address) const;

  std::vector<Rule> allow_, deny_;
  std::optional<std::vector<Rule>> only_;
  std::vector<Address> own_;
};

bool is_loopback(const Address& address);

}  // namespace thaw::net
