#include "guest/init/tunnels.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "guest/protocol/tunnel.h"

namespace thaw::init {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

int call_on_loopback(int (*call)(int, const sockaddr*, socklen_t), int socket, int family, std::uint16_t port) {
  const sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
  return family == AF_INET ? call(socket, reinterpret_cast<const sockaddr*>(&four), sizeof four)
                           : call(socket, reinterpret_cast<const sockaddr*>(&six), sizeof six);
}

void switch_on(int socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket, level, option, &on, sizeof on);
}

void watch_flow(Poller& poller, Flow& flow, int from, int to) {
  const auto move = [&flow, from, to] {
    flow.read_from(from);
    flow.write_to(to);
  };
  if (flow.wants_to_read()) poller.when_readable(from, move);
  if (flow.wants_to_write()) poller.when_writable(to, move);
}

}  // namespace

void Tunnels::listen(bool is_open) {
  if (!is_open) listener_.reset();
  if (!is_open || listener_) return;
  UniqueFd socket{check(::socket(AF_INET, SOCK_STREAM | kFlags, 0), "making a socket")};
  switch_on(socket.get(), SOL_SOCKET, SO_REUSEADDR);
  check(call_on_loopback(::bind, socket.get(), AF_INET, exec::kProxyPort), "bind");
  check(::listen(socket.get(), SOMAXCONN), "listen");
  listener_ = std::move(socket);
}

void Tunnels::add(UniqueFd host, std::string_view unsent, std::uint32_t operation, std::uint16_t port) {
  auto& tunnel = tunnels_.emplace_back(
      Tunnel{.host = std::move(host), .unsent = std::string{unsent}, .operation = operation, .port = port});
  if (port != 0) connect(tunnel, Tunnel::Phase::kConnecting);
}

// They go in the next round, as they may have registered for this one.
void Tunnels::cut_all() {
  for (auto& tunnel : tunnels_) tunnel.phase = Tunnel::Phase::kCut;
}

void Tunnels::connect(Tunnel& tunnel, Tunnel::Phase phase) {
  const int family = phase == Tunnel::Phase::kConnecting ? AF_INET : AF_INET6;
  tunnel.phase = phase;
  tunnel.local.reset(::socket(family, SOCK_STREAM | kFlags, 0));
  const bool failed = !tunnel.local || call_on_loopback(::connect, tunnel.local.get(), family, tunnel.port) < 0;
  if (failed && errno != EINPROGRESS) on_connected(tunnel, errno);
}

// A server that listens on "localhost" may have only one of the two addresses.
void Tunnels::on_connected(Tunnel& tunnel, int error) {
  if (error != 0 && tunnel.phase == Tunnel::Phase::kConnecting)
    return connect(tunnel, Tunnel::Phase::kConnectingOverIpv6);
  tunnel.to_host = Flow{tunnel.unsent + exec::pack(tunnel.operation, exec::Done{error})};
  tunnel.to_host.write_to(tunnel.host.get());
  tunnel.phase = error == 0 ? Tunnel::Phase::kOpen : Tunnel::Phase::kCut;
  switch_on(tunnel.local.get(), IPPROTO_TCP, TCP_NODELAY);
}

void Tunnels::accept(Tunnel& tunnel) {
  if (tunnel.phase != Tunnel::Phase::kAwaitingClient) return;
  tunnel.local.reset(::accept4(listener_.get(), nullptr, nullptr, kFlags));
  if (tunnel.local) on_connected(tunnel, 0);
}

void Tunnels::watch_open(Poller& poller, Tunnel& tunnel) {
  watch_flow(poller, tunnel.to_host, tunnel.local.get(), tunnel.host.get());
  watch_flow(poller, tunnel.to_local, tunnel.host.get(), tunnel.local.get());
}

void Tunnels::watch(Poller& poller) {
  using enum Tunnel::Phase;
  tunnels_.remove_if(
      [](const Tunnel& one) { return one.phase == kCut || (one.to_host.is_over() && one.to_local.is_over()); });
  for (auto& tunnel : tunnels_) {
    if (tunnel.phase == kOpen) {
      watch_open(poller, tunnel);
      continue;
    }
    // The host says nothing until it has its answer, so this is its end.
    poller.when_readable(tunnel.host.get(), [&tunnel] { tunnel.phase = kCut; });
    if (tunnel.phase == kAwaitingClient) {
      poller.when_readable(listener_.get(), [this, &tunnel] { accept(tunnel); });
      continue;
    }
    poller.when_writable(tunnel.local.get(), [&tunnel] {
      int error = 0;
      socklen_t size = sizeof error;
      ::getsockopt(tunnel.local.get(), SOL_SOCKET, SO_ERROR, &error, &size);
      if (tunnel.phase != kCut) on_connected(tunnel, error);
    });
  }
}

}  // namespace thaw::init
