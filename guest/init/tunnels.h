#pragma once

#include <list>

#include "base/flow.h"
#include "base/unique_fd.h"
#include "guest/init/poller.h"

namespace thaw::init {

// Joins connections from the host to TCP connections on the guest's loopback. See guest/protocol/tunnel.h.
class Tunnels {
 public:
  void listen(bool is_open);
  // Takes over a connection, with the frames that it has yet to send.
  void add(UniqueFd host, std::string_view unsent, std::uint32_t operation, std::uint16_t port);
  // In a clone, whose host has none of them.
  void cut_all();

  void watch(Poller& poller);

 private:
  struct Tunnel {
    enum class Phase { kAwaitingClient, kConnecting, kConnectingOverIpv6, kOpen, kCut };

    UniqueFd host, local;
    std::string unsent;
    std::uint32_t operation = 0;
    std::uint16_t port = 0;
    Phase phase = Phase::kAwaitingClient;
    Flow to_host, to_local;
  };

  static void connect(Tunnel& tunnel, Tunnel::Phase phase);
  static void on_connected(Tunnel& tunnel, int error);
  static void watch_open(Poller& poller, Tunnel& tunnel);
  void accept(Tunnel& tunnel);

  UniqueFd listener_;
  std::list<Tunnel> tunnels_;
};

}  // namespace thaw::init
