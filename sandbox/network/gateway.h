#pragma once

#include <mutex>
#include <thread>

#include "base/jail/jailed_process.h"
#include "base/socket.h"
#include "guest/protocol.h"
#include "sandbox/model/proxy_messages.h"
#include "sandbox/network/tunnel.h"

namespace thaw::net {

// A sandbox's `thaw-proxy`, which ends with this object or this process. Any thread may use it.
//
//   the guest's program --TCP--> the init --vsock--> the monitor --socket--> thaw-proxy --TCP--> an allowed host
//
// The proxy asks for each of its connections to the init, and one thread here has the monitor join them. No data passes
// through this process. The proxy's check of the rules is the only one that counts.
class Gateway {
 public:
  // `join` is called on a thread of its own. Throws RequestError for a port that cannot be taken.
  Gateway(const std::string& program, ProxyConfig config, JoinToInit join);
  Gateway(const Gateway&) = delete;
  Gateway& operator=(const Gateway&) = delete;
  ~Gateway();

  const Network& network() const { return network_; }  // With the ports that it has taken.
  Traffic traffic_since(Clock::time_point time);

 private:
  Network network_;
  SocketPair dials_, queries_;
  std::optional<jail::JailedProcess> proxy_;
  std::mutex asking_;
  std::thread dialer_;
};

// What makes the guest's programs use the proxy. None, if the network has none.
Variables proxy_variables(const Network& network, std::uint32_t init_revision = exec::kRevision);

// Those of this process's variables that name the host's own proxy.
Variables own_upstream();

}  // namespace thaw::net
