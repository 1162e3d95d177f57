#pragma once

#include "base/unique_fd.h"

namespace thaw::init {

// Gives the guest an `eth0` and a default route. The interface's other end is in a network namespace of the init's
// own, where every address is local and every TCP port leads to one socket. So the kernel ends each outgoing
// connection there, and no firewall or route that the guest's root sets up for itself has to know of it.
class Router {
 public:
  Router();

  // What it accepts has the destination as its own address. While there is none, connections are refused.
  UniqueFd listen() const;
  UniqueFd bind_name_server() const;

 private:
  UniqueFd guest_namespace_, own_namespace_, listeners_, steering_;
};

}  // namespace thaw::init
