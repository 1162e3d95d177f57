#pragma once

#include "sandbox/model/policy.h"
#include "thaw/command.h"

namespace thaw::net {

// The host's own proxy.
struct Upstream {
  // By `http_proxy` and its kin, in lower case. None for a connection that goes direct.
  // Throws RequestError, without its URL, which may hold a password.
  static std::optional<Upstream> choose(const Variables& variables, bool is_tunnel, const Target& target,
                                        const std::optional<Address>& address);

  Target target;
  std::string credentials;  // A whole header, or nothing.
};

}  // namespace thaw::net
