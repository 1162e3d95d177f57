#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// No packet leaves a guest. A proxy on the host makes the connections that rules allow, and brings ports in.
namespace thaw {

// A port of the host's that leads to one on the guest's loopback.
struct PublishedPort {
  std::string address = "127.0.0.1";
  std::uint16_t host_port = 0;  // Zero takes a free one, which `Sandbox::network` then gives.
  std::uint16_t guest_port = 0;

  std::string text() const;  // ADDRESS:HOSTPORT:PORT.
  bool operator==(const PublishedPort&) const = default;
};

// [[ADDRESS:]HOSTPORT:]PORT. Without a host's port, it is the same as the guest's.
PublishedPort parse_published_port(std::string_view text);

// A port on the guest's loopback that leads to one place outside, which needs no rule.
struct ForwardedPort {
  std::uint16_t guest_port = 0;
  std::string host;
  std::uint16_t host_port = 0;

  std::string text() const;  // PORT:HOST:HOSTPORT.
  bool operator==(const ForwardedPort&) const = default;
};

ForwardedPort parse_forwarded_port(std::string_view text);

// A rule is HOST[:PORT]. HOST is a name, `*.name` for all below that, `*`, an address, or a range as in 10.0.0.0/8.
// Loopback, private and link-local addresses are reached only through a rule in `allow` that names them.
struct Network {
  std::vector<std::string> allow;
  // For a service whose callers may narrow its rules: a connection must match none of `deny`, and one of `only`.
  std::vector<std::string> deny;
  std::optional<std::vector<std::string>> only;
  bool always_proxy = false;  // Even with no rule in `allow`, so that each refusal is told and listed.

  std::uint32_t connection_limit = 512;                // Outgoing ones, at once.
  std::uint64_t byte_limit = std::uint64_t{16} << 30;  // Of those, both ways, since the sandbox started or resumed.

  std::vector<PublishedPort> publish;
  std::vector<ForwardedPort> forward;

  bool has_proxy() const { return always_proxy || !allow.empty() || !forward.empty(); }
  bool operator==(const Network&) const = default;
};

// Throws for a rule, a port or a limit that cannot be used.
void check_network(const Network& network);

}  // namespace thaw
