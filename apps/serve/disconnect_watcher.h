#pragma once

#include <functional>
#include <thread>

#include "http/exchange.h"

namespace thaw::serve {

// Looks after a client while the request's own thread waits in libthaw.
class DisconnectWatcher {
 public:
  // `tick` runs on a thread of its own at each interval, and at once when the client or the sandbox goes.
  // It is told whether either has gone.
  DisconnectWatcher(http::Exchange& exchange, Clock::duration interval, std::function<void(bool is_over)> tick);
  DisconnectWatcher(const DisconnectWatcher&) = delete;
  DisconnectWatcher& operator=(const DisconnectWatcher&) = delete;
  ~DisconnectWatcher();

 private:
  Event done_;
  std::thread thread_;
};

}  // namespace thaw::serve
