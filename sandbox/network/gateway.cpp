#include "sandbox/network/gateway.h"

#include "base/environment.h"
#include "base/io.h"
#include "base/quiet_thread.h"
#include "guest/protocol/tunnel.h"
#include "sandbox/model/policy.h"

namespace thaw::net {
namespace {

constexpr std::chrono::seconds kAnswerTimeout{30};

// Each connection has a thread, and buffers in the kernel.
constexpr jail::Bounds kProxyBounds{.cpus = 2, .tasks = 2048, .memory_bytes = 1ULL << 30};

// Fills in a port that was left to the kernel.
UniqueFd listen_on(PublishedPort& port) {
  SocketAddress address{Address::parse(port.address).value_or(Address{}), port.host_port};
  UniqueFd socket{::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  const int on = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
      ::bind(socket.get(), address.get(), address.size) < 0 || ::listen(socket.get(), SOMAXCONN) < 0) {
    const int error = errno;
    throw RequestError{"`publish`: cannot listen on ", Target{port.address, port.host_port}.text(), ": ",
                       describe_errno(error), "; free that port, or give another, or 0 for any"};
  }
  check(::getsockname(socket.get(), address.get(), &address.size), "getsockname");
  port.host_port = address.port();
  return socket;
}

// A socket that cannot be joined is closed, which tells the proxy.
void answer_dials(int dials, const JoinToInit& join) {
  while (!has_hung_up(dials)) {
    try {
      const auto request = rpc::receive(dials, rpc::Size::kDatagram);
      if (request && request->is<Dial>()) join(request->fd(0));
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace

Gateway::Gateway(const std::string& program, ProxyConfig config, JoinToInit join)
    : dials_{SOCK_SEQPACKET}, queries_{SOCK_SEQPACKET} {
  std::vector<UniqueFd> listeners;
  listeners.reserve(config.network.publish.size());
  for (auto& port : config.network.publish) listeners.push_back(listen_on(port));
  network_ = config.network;
  const auto file = memory_file(encode(config));
  std::vector<Argument> arguments{{"", file.get()}, {"", dials_.theirs.get()}, {"", queries_.theirs.get()}};
  for (const auto& listener : listeners) arguments.push_back({"", listener.get()});
  auto& proxy = proxy_.emplace(program, arguments, kProxyBounds, jail::JailedProcess::Walls::kOnlyCgroup);
  dials_.theirs.reset();
  queries_.theirs.reset();
  if (traffic_since(Clock::now()).truncated) throw HostError{"the proxy ", proxy.describe_end()};
  dialer_ = start_quiet_thread([dials = dials_.ours.get(), join = std::move(join)] { answer_dials(dials, join); });
}

Gateway::~Gateway() {
  proxy_.reset();
  ::shutdown(dials_.ours.get(), SHUT_RDWR);
  dialer_.join();
}

// A late answer would pass for the next question's, so a proxy that is silent ends.
Traffic Gateway::traffic_since(Clock::time_point time) {
  const std::lock_guard held{asking_};
  const int socket = queries_.ours.get();
  rpc::send(socket, AskTraffic{time});
  const auto answer = rpc::receive(socket, rpc::Size::kAny, Clock::now() + kAnswerTimeout);
  if (answer) return answer->as_reply<Traffic>();
  if (proxy_) proxy_->process().kill();
  return {.truncated = true};
}

// Programs disagree on the case. Node.js reads them only when it is told to.
Variables proxy_variables(const Network& network, std::uint32_t init_revision) {
  if (!network.has_proxy()) return {};
  // Podman hands these on to its containers, which have a loopback of their own.
  const auto* address = init_revision < exec::kRoutingRevision ? "127.0.0.1" : exec::kRouterAddress;
  const auto url = concat("http://", address, ':', exec::kProxyPort);
  const auto direct = joined(Policy{network}.not_for_the_proxy(init_revision), ",");
  return {{"http_proxy", url},  {"HTTP_PROXY", url},  {"https_proxy", url},       {"HTTPS_PROXY", url},
          {"no_proxy", direct}, {"NO_PROXY", direct}, {"NODE_USE_ENV_PROXY", "1"}};
}

Variables own_upstream() {
  Variables found;
  for (const char* name :
       {"http_proxy", "https_proxy", "all_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}) {
    if (const auto value = variable(name); !value.empty()) found.try_emplace(lower_case(name), value);
  }
  return found;
}

}  // namespace thaw::net
