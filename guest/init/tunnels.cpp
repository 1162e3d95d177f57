#include "guest/init/tunnels.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "base/io.h"

namespace thaw::init {
namespace {

using net::Address;
using net::SocketAddress;

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

SocketAddress address_of(std::string_view text, std::uint16_t port) {
  return {Address::parse(text).value_or(Address{}), port};
}

void switch_on(int socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket, level, option, &on, sizeof on);
}

UniqueFd listen_on(const SocketAddress& address) {
  UniqueFd socket{check(::socket(address.storage.ss_family, SOCK_STREAM | kFlags, 0), "making a socket")};
  switch_on(socket.get(), SOL_SOCKET, SO_REUSEADDR);
  check(::bind(socket.get(), address.get(), address.size), "bind");
  check(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

std::string request_line(std::string_view method, std::string_view target) {
  return concat(method, ' ', target, " HTTP/1.1\r\n\r\n");
}

}  // namespace

// The old ones close first, for their ports. A failure leaves none.
void Tunnels::listen(const exec::Listen& request) {
  using enum Listener::Kind;
  listeners_.clear();
  if (!request.is_open) return;
  if (!router_) router_.emplace();
  std::vector<Listener> opened;
  opened.push_back({router_->bind_name_server(), kNameServer});
  opened.push_back({router_->listen(), kRouter});
  opened.push_back({listen_on(address_of("127.0.0.1", exec::kProxyPort)), kProxy});
  for (const auto& [address, port, target] : request.forwards) {
    opened.push_back({listen_on(address_of(address, port)), kForward, target});
  }
  listeners_ = std::move(opened);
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
  const auto address = address_of(phase == Tunnel::Phase::kConnecting ? "127.0.0.1" : "::1", tunnel.port);
  tunnel.phase = phase;
  tunnel.local.reset(::socket(address.storage.ss_family, SOCK_STREAM | kFlags, 0));
  const bool failed = !tunnel.local || ::connect(tunnel.local.get(), address.get(), address.size) < 0;
  if (failed && errno != EINPROGRESS) on_connected(tunnel, errno);
}

// A server that listens on "localhost" may have only one of the two addresses.
void Tunnels::on_connected(Tunnel& tunnel, int error, const std::string& request) {
  using enum Tunnel::Phase;
  if (error != 0 && tunnel.phase == kConnecting) return connect(tunnel, kConnectingOverIpv6);
  tunnel.to_host = Flow{tunnel.unsent + exec::pack(tunnel.operation, exec::Done{error}) + request};
  tunnel.to_host.write_to(tunnel.host.get());
  tunnel.phase = error != 0 ? kCut : request.empty() ? kOpen : kAsking;
  switch_on(tunnel.local.get(), IPPROTO_TCP, TCP_NODELAY);
}

void Tunnels::accept(Tunnel& tunnel, const Listener& listener) {
  using enum Listener::Kind;
  if (listener.kind == kNameServer) return take_question(tunnel, listener.socket.get());
  tunnel.local.reset(::accept4(listener.socket.get(), nullptr, nullptr, kFlags));
  if (!tunnel.local) return;
  tunnel.accepted = Clock::now();
  auto target = listener.target;
  bool is_for_proxy = listener.kind == kProxy;
  if (listener.kind == kRouter) {
    SocketAddress own;
    ::getsockname(tunnel.local.get(), own.get(), &own.size);
    const auto host = stand_ins_.host_at(Address::of(own.get()).value_or(Address{}));
    target = concat(host.find(':') == std::string::npos ? host : concat('[', host, ']'), ':', own.port());
    is_for_proxy = host == exec::kRouterAddress && own.port() == exec::kProxyPort;
  }
  on_connected(tunnel, 0, is_for_proxy ? "" : request_line("CONNECT", target));
}

// A name has no record but its stand-in, so any other question is answered here, and the tunnel goes on waiting.
void Tunnels::take_question(Tunnel& tunnel, int socket) {
  std::array<char, 512> buffer{};
  tunnel.asker = {};
  const auto count = ::recvfrom(socket, buffer.data(), buffer.size(), 0, tunnel.asker.get(), &tunnel.asker.size);
  auto question = Question::parse({buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0))});
  if (!question) return;
  if (question->host().empty()) return answer_question(tunnel, question->answer(Question::Verdict::kKnown));
  on_connected(tunnel, 0, request_line(exec::kResolveMethod, question->host()));
  tunnel.question = std::move(question);
}

void Tunnels::answer_question(const Tunnel& tunnel, const std::string& answer) const {
  const auto server = std::ranges::find(listeners_, Listener::Kind::kNameServer, &Listener::kind);
  if (server == listeners_.end()) return;
  ::sendto(server->socket.get(), answer.data(), answer.size(), 0, tunnel.asker.get(), tunnel.asker.size);
}

// It reads no byte past an agreement, and a refusal is longer than one.
void Tunnels::read_answer(Tunnel& tunnel) {
  using enum Question::Verdict;
  if (tunnel.phase != Tunnel::Phase::kAsking) return;
  std::array<char, exec::kAgreement.size()> buffer{};
  const auto count = ::recv(tunnel.host.get(), buffer.data(), buffer.size() - tunnel.answer.size(), MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0 && tunnel.answer.append(buffer.data(), static_cast<std::size_t>(count)).size() < buffer.size()) return;
  const bool agrees = tunnel.answer == exec::kAgreement;
  tunnel.phase = agrees && !tunnel.question ? Tunnel::Phase::kOpen : Tunnel::Phase::kCut;
  if (!tunnel.question) return;
  const auto& question = *tunnel.question;
  const bool may_pass = count <= 0 || tunnel.answer.starts_with("HTTP/1.1 429");
  answer_question(tunnel, agrees ? question.answer(kKnown, stand_ins_.address_of(question.host()))
                                 : question.answer(may_pass ? kFailed : kUnknown));
}

// The host ends a stream by shutting its own way. If it closes both while the client could still send, it has cut it.
void Tunnels::pass_to_guest(Tunnel& tunnel) {
  if (tunnel.phase != Tunnel::Phase::kOpen) return;
  tunnel.to_local.read_from(tunnel.host.get());
  const bool could_send = !tunnel.to_host.is_over() || tunnel.to_host.write_failed();
  if (tunnel.to_local.is_over() && !tunnel.answer.empty() && could_send &&
      ::send(tunnel.host.get(), "", 0, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    switch_on(tunnel.local.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT);  // It is writable once all has been delivered.
    tunnel.phase = Tunnel::Phase::kResetting;
    return;
  }
  tunnel.to_local.write_to(tunnel.local.get());
}

void Tunnels::watch_open(Poller& poller, Tunnel& tunnel) {
  const auto to_guest = [&tunnel] { pass_to_guest(tunnel); };
  const auto to_host = [&tunnel] {
    tunnel.to_host.read_from(tunnel.local.get());
    tunnel.to_host.write_to(tunnel.host.get());
  };
  if (tunnel.to_host.wants_to_read()) poller.when_readable(tunnel.local.get(), to_host);
  if (tunnel.to_host.wants_to_write()) poller.when_writable(tunnel.host.get(), to_host);
  if (tunnel.to_local.wants_to_read()) poller.when_readable(tunnel.host.get(), to_guest);
  if (tunnel.to_local.wants_to_write()) poller.when_writable(tunnel.local.get(), to_guest);
}

bool Tunnels::holds_unsent_data(Clock::time_point opened_since) const {
  using enum Tunnel::Phase;
  const auto has_client = [](const Listener& one) { return is_readable(one.socket.get()); };
  const auto has_data = [opened_since](const Tunnel& one) {
    if (one.accepted < opened_since || (one.phase != kAsking && one.phase != kOpen)) return false;
    return one.to_host.wants_to_write() || (one.to_host.wants_to_read() && is_readable(one.local.get()));
  };
  return std::ranges::any_of(listeners_, has_client) || std::ranges::any_of(tunnels_, has_data);
}

void Tunnels::watch(Poller& poller, Tunnel& tunnel) {
  using enum Tunnel::Phase;
  const auto cut = [&tunnel] { tunnel.phase = kCut; };
  switch (tunnel.phase) {
    case kOpen: return watch_open(poller, tunnel);
    case kResetting: return poller.when_writable(tunnel.local.get(), cut);
    case kAsking:
      if (tunnel.to_host.wants_to_write()) {
        poller.when_writable(tunnel.host.get(), [&tunnel] { tunnel.to_host.write_to(tunnel.host.get()); });
      }
      return poller.when_readable(tunnel.host.get(), [this, &tunnel] { read_answer(tunnel); });
    case kAwaitingClient:
      poller.when_readable(tunnel.host.get(), cut);  // The host says nothing until it has its answer.
      // By their places, since a request in this round may replace them.
      for (std::size_t i = 0; i < listeners_.size(); ++i) {
        poller.when_readable(listeners_[i].socket.get(), [this, &tunnel, i] {
          if (tunnel.phase == kAwaitingClient && i < listeners_.size()) accept(tunnel, listeners_[i]);
        });
      }
      return;
    default:
      poller.when_readable(tunnel.host.get(), cut);
      poller.when_writable(tunnel.local.get(), [&tunnel] {
        int error = 0;
        socklen_t size = sizeof error;
        ::getsockopt(tunnel.local.get(), SOL_SOCKET, SO_ERROR, &error, &size);
        if (tunnel.phase != kCut) on_connected(tunnel, error);
      });
  }
}

void Tunnels::watch(Poller& poller) {
  tunnels_.remove_if([](const Tunnel& tunnel) {
    if (tunnel.phase == Tunnel::Phase::kResetting) return false;
    if (tunnel.phase != Tunnel::Phase::kCut) return tunnel.to_host.is_over() && tunnel.to_local.is_over();
    const linger at_once{.l_onoff = 1, .l_linger = 0};
    ::setsockopt(tunnel.local.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    return true;
  });
  for (auto& tunnel : tunnels_) watch(poller, tunnel);
}

}  // namespace thaw::init
