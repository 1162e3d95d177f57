#pragma once

#include "sandbox/network/policy.h"
#include "sandbox/network/proxy/ledger.h"

namespace thaw::net {

// Serves the guest's clients of the proxy, each on its caller's thread.
class Egress {
 public:
  Egress(const Order& order, Ledger& ledger);

  void serve(int guest) const;

 private:
  Policy policy_;
  Variables upstream_;
  Ledger& ledger_;
};

}  // namespace thaw::net
