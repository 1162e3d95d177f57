#include "sandbox/network/proxy/relay.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <array>
#include <utility>

#include "base/io.h"

namespace thaw::net {
namespace {

pollfd wait_for(int socket, const Flow& from_it, const Flow& to_it) {
  const auto events =
      static_cast<short>((from_it.wants_to_read() ? POLLIN : 0) | (to_it.wants_to_write() ? POLLOUT : 0));
  return {.fd = events == 0 ? -1 : socket, .events = events, .revents = 0};
}

}  // namespace

void relay(int guest, int outside, Flow from_guest, Flow to_guest, const Meter& meter,
           std::function<void()> on_all_sent) {
  const int on = 1;
  ::setsockopt(outside, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  ::setsockopt(outside, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  while (meter(from_guest.read_from(guest), to_guest.read_from(outside))) {
    if (to_guest.read_failed()) return;  // The init takes a close without a shutdown for a reset.
    from_guest.write_to(outside);
    to_guest.write_to(guest);
    if (from_guest.is_over() && on_all_sent) std::exchange(on_all_sent, {})();
    if (from_guest.is_over() && (to_guest.is_over() || has_hung_up(guest))) return;
    std::array waits{wait_for(guest, from_guest, to_guest), wait_for(outside, to_guest, from_guest)};
    if (from_guest.is_over()) waits[0].fd = guest;  // For its hang-up.
    ::poll(waits.data(), waits.size(), -1);
  }
}

}  // namespace thaw::net
