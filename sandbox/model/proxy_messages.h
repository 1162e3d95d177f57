#pragma once

#include "base/rpc.h"
#include "base/timeline.h"
#include "sandbox/model/options.h"
#include "thaw/command.h"

// Between libthaw and its `thaw-proxy CONFIG DIALS QUERIES [LISTENER...]`. The arguments are descriptors: of the
// encoded config, of two SOCK_SEQPACKET sockets, and of a listening socket for each published port.
//
// Both speak base/rpc.h. Over DIALS the proxy sends Dial, and over QUERIES it answers AskTraffic. It ends when QUERIES
// closes.
namespace thaw {

void fields(auto& codec, Connection& connection) {
  auto& [host, port, allowed, address, problem, sent_bytes, received_bytes] = connection;
  codec(host, port, allowed, address, problem, sent_bytes, received_bytes);
}

}  // namespace thaw

namespace thaw::net {

// Together they leave a monitor some of its 2,048 connections for a live sandbox's clients.
constexpr std::size_t kMaxOutgoing = 1024, kMaxIncoming = 512;
constexpr std::size_t kMaxPorts = 32;

constexpr std::size_t kMaxListed = 10'000;
constexpr std::size_t kMaxEncoded = 64 << 20;

struct ProxyConfig {
  Network network;
  Variables upstream;
  void fields(auto& codec) { codec(network, upstream); }
};

// Comes with a stream socket, which is to be joined to the guest's init. It has no answer.
using Dial = rpc::Empty<std::uint8_t{64}>;

// A keeper takes this request too.
struct AskTraffic {
  static constexpr std::uint8_t kType = 65;
  Clock::time_point since;

  void fields(auto& codec) { codec(since); }
};

struct Traffic {
  static constexpr std::uint8_t kType = 66;
  std::vector<Connection> connections;  // Outgoing ones.
  bool truncated = false;
  Clock::time_point last_incoming;  // To a published port.
  bool has_unsent =
      false;  // Whether one that was opened since has been closed by the guest, and is still being passed on.
  void fields(auto& codec) { codec(connections, truncated, last_incoming, has_unsent); }
};

}  // namespace thaw::net
