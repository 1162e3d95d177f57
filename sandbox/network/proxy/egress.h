#pragma once

#include "sandbox/model/policy.h"
#include "sandbox/network/proxy/connection_log.h"

namespace thaw::net {

// Serves the guest's clients of the proxy, each on its caller's thread.
class Egress {
 public:
  Egress(const ProxyConfig& config, ConnectionLog& log);

  void serve(int guest) const;

 private:
  Policy policy_;
  Variables upstream_;
  ConnectionLog& log_;
};

}  // namespace thaw::net
