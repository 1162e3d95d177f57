#pragma once

#include "thaw/network.h"
#include "thaw/result.h"

// The first two are part of a stored sandbox's manifest, so a change to them is a new format.
namespace thaw {

void fields(auto& codec, PublishedPort& port) { codec(port.address, port.host_port, port.guest_port); }

void fields(auto& codec, Network& network) {
  codec(network.allow, network.deny, network.only, network.always_proxy, network.connection_limit, network.byte_limit,
        network.publish);
}

void fields(auto& codec, Connection& connection) {
  codec(connection.host, connection.port, connection.allowed, connection.address, connection.problem,
        connection.sent_bytes, connection.received_bytes);
}

}  // namespace thaw
