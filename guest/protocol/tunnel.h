#pragma once

#include "guest/protocol.h"

// How the guest's TCP connections reach the host, and the host's reach the guest.
//
// Whatever goes out is a request to the host's HTTP proxy. A program may write that itself, at the proxy's port. For
// any other, the init does: `CONNECT HOST:PORT` for a connection, and `RESOLVE NAME` for a question to its name server.
namespace thaw::exec {

// Where the guest's programs find the proxy: at the router, and on loopback, where only root could take it first.
constexpr std::uint16_t kProxyPort = 1021;

// From 198.18.0.0/15, which is set aside for tests and so is no address that a rule would name.
constexpr const char* kRouterAddress = "198.18.0.1";
constexpr const char* kGuestAddress = "198.18.0.2";

constexpr std::string_view kResolveMethod = "RESOLVE";
constexpr std::string_view kAgreement = "HTTP/1.1 200 OK\r\n\r\n";  // The proxy's whole answer to either request.

// From this revision on, the init has a router, a name server and forwards. Before, it had only the proxy's port.
constexpr std::uint32_t kRoutingRevision = 4;

// A port on the guest's loopback whose clients go to `target`, which is HOST:PORT.
struct Forward {
  std::string address;
  std::uint16_t port = 0;
  std::string target;
  void fields(auto& codec) { codec(address, port, target); }
};

// Opens or closes every way out. Clients wait there for a Tunnel.
struct Listen {
  static constexpr Type kType = Type::kListen;
  bool is_open = true;
  std::vector<Forward> forwards;
  void fields(auto& codec) {
    codec(is_open);
    codec.since(kRoutingRevision, forwards);
  }
};

// The first and only request of a connection of its own. After a Done without an error, both ways carry the bytes of a
// TCP connection and no more frames. The host opens them all, so a guest cannot have more than the host wants.
struct Tunnel {
  static constexpr Type kType = Type::kTunnel;
  std::uint16_t port = 0;  // To connect to. Zero waits for the next client that wants to go out instead.
  void fields(auto& codec) { codec(port); }
};

// A program's write succeeds before the host has even dialled, so it may exit with its data still in the guest. This
// ends when the connections of the last `within_ms` have handed on all that was written, or after kDrainTimeout.
struct Drain {
  static constexpr Type kType = Type::kDrain;
  std::uint64_t within_ms = 0;
  void fields(auto& codec) { codec(within_ms); }
};
constexpr std::chrono::seconds kDrainTimeout{10};

}  // namespace thaw::exec
