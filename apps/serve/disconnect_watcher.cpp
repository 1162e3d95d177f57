#include "apps/serve/disconnect_watcher.h"

#include "base/poll.h"

namespace thaw::serve {

DisconnectWatcher::DisconnectWatcher(http::Exchange& exchange, Clock::duration interval, std::function<void(bool)> tick)
    : thread_{[this, &exchange, interval, tick = std::move(tick)] {
        using enum http::Exchange::Woken;
        try {
          auto woken = kLate;
          while (woken == kLate) {
            woken = exchange.await(done_.fd(), Clock::now() + interval);
            if (woken == kReady) return;
            tick(woken != kLate);
          }
          while (!becomes_readable(done_.fd(), Clock::now() + interval)) tick(true);
        } catch (const std::exception&) {
          exchange.cut();
        }
      }} {}

DisconnectWatcher::~DisconnectWatcher() {
  done_.raise();
  thread_.join();
}

}  // namespace thaw::serve
