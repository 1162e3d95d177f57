#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/address.h"
#include "guest/protocol/tunnel.h"
#include "thaw/network.h"

namespace thaw::net {

// Where a connection is to go.
struct Target {
  // HOST[:PORT], with brackets around an IPv6 address that has a port. The host is in lower case, and not checked.
  static std::optional<Target> split(std::string_view text, std::uint16_t usual_port = 0);

  bool has_valid_host() const;
  std::string text() const;
  std::string as_rule() const;  // Without a port, if it has none.
  bool operator==(const Target&) const = default;

  std::string host;
  std::uint16_t port = 0;  // None if only its name is asked for.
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
  // `localhost` or a loopback address, and a port, if it is about no more than that.
  std::optional<Target> loopback_port() const;
  std::uint16_t port() const { return port_; }
  bool is_any() const { return name_ == "*"; }
  bool is_on_loopback() const;  // Of an address or a range.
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

  // For the guest's name server. A name passes if it would at some port.
  std::optional<std::string> refuse_look_up(const std::string& host) const;

  // The ports of the guest's loopback that lead out: the forwarded ones, and those that a rule names on loopback.
  std::vector<exec::Forward> forwards() const;
  // What the guest's programs do not take to the HTTP proxy, in the words of `no_proxy`.
  std::vector<std::string> not_for_the_proxy(std::uint32_t init_revision = exec::kRevision) const;

 private:
  bool is_forwarded(const Target& target) const;
  std::optional<std::string> refuse_special(const Target& target, const Address& address) const;

  std::vector<Rule> allow_, deny_;
  std::optional<std::vector<Rule>> only_;
  std::vector<ForwardedPort> forward_;
  std::vector<Address> own_;
};

bool is_loopback(const Address& address);

}  // namespace thaw::net
