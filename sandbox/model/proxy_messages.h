#pragma once

#include "base/codec.h"
#include "base/timeline.h"
#include "sandbox/model/fields.h"
#include "thaw/command.h"

// Between libthaw and its `thaw-proxy CONFIG DIALS QUERIES [LISTENER...]`. The arguments are descriptors: of the
// encoded config, of two SOCK_SEQPACKET sockets, and of a listening socket for each published port.
//
// Over DIALS the proxy sends stream sockets, each to be joined to the guest's init. Over QUERIES it is sent a time, and
// answers with a file that has a Traffic. It ends when QUERIES closes.
namespace thaw::net {

// Together they leave a monitor some of its 256 connections for a live sandbox's clients.
constexpr std::size_t kMaxOutgoing = 96, kMaxIncoming = 96;
constexpr std::size_t kMaxPorts = 32;

constexpr std::size_t kMaxListed = 10'000;
constexpr std::size_t kMaxEncoded = 64 << 20;

struct ProxyConfig {
  Network network;
  Variables upstream;
  void fields(auto& codec) { codec(network, upstream); }
};

// What has happened since some time.
struct Traffic {
  std::vector<Connection> connections;  // Outgoing ones.
  bool truncated = false;
  Clock::time_point last_incoming;  // To a published port.
  void fields(auto& codec) { codec(connections, truncated, last_incoming); }
};

}  // namespace thaw::net
