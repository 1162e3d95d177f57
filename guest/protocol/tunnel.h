#pragma once

#include "guest/protocol.h"

// How TCP connections on the guest's loopback reach the host.
namespace thaw::exec {

// Where the guest's programs find the proxy. Only root could take this port first.
constexpr std::uint16_t kProxyPort = 1021;

// Opens or closes the proxy's port. Its clients wait there for a Tunnel.
struct Listen {
  static constexpr Type kType = Type::kListen;
  bool is_open = true;
  void fields(auto& codec) { codec(is_open); }
};

// The first and only request of a connection of its own. After a Done without an error, both ways carry the bytes of a
// TCP connection and no more frames. The host opens them all, so a guest cannot have more than the host wants.
struct Tunnel {
  static constexpr Type kType = Type::kTunnel;
  std::uint16_t port = 0;  // To connect to. Zero waits for the next client of the proxy's port instead.
  void fields(auto& codec) { codec(port); }
};

}  // namespace thaw::exec
