#pragma once

#include <functional>

#include "base/flow.h"

namespace thaw::net {

// Is told of each read before it goes on, and returns false to end the connection.
using Meter = std::function<bool(std::size_t from_guest, std::size_t to_guest)>;

// Until both ways have ended, or the guest's end has gone.
void relay(int guest, int outside, Flow from_guest, Flow to_guest, const Meter& meter,
           std::function<void()> on_all_sent = {});

}  // namespace thaw::net
