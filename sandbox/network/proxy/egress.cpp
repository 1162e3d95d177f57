#include "sandbox/network/proxy/egress.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <algorithm>

#include "base/error.h"
#include "base/io.h"
#include "base/socket.h"
#include "sandbox/network/proxy/relay.h"
#include "sandbox/network/proxy/request.h"
#include "thaw/command.h"

namespace thaw::net {
namespace {

// The host's own proxy.
struct Upstream {
  // By `http_proxy` and its kin, in lower case. None for a connection that goes direct.
  // Throws RequestError, without its URL, which may hold a password.
  static std::optional<Upstream> choose(const Variables& variables, bool is_tunnel, const Target& target,
                                        const std::optional<Address>& address);

  Target target;
  std::string credentials;  // A whole header, or nothing.
};

std::string value_of(const Variables& variables, const char* name) {
  const auto found = variables.find(name);
  return found == variables.end() ? "" : found->second;
}

// A name in `no_proxy` stands for all below it too.
bool is_exempt(std::string_view entry, const Target& target, const std::optional<Address>& address) {
  if (entry != "*") entry.remove_prefix(std::min(entry.find_first_not_of("*."), entry.size()));
  try {
    return Rule{entry}.matches(target, address) || Rule{concat("*.", entry)}.matches(target, address);
  } catch (const RequestError&) {
    return false;
  }
}

Upstream parse(std::string_view url) {
  if (const auto end = url.find("://"); end != std::string_view::npos) {
    if (lower_case(url.substr(0, end)) != "http") throw RequestError{"the host's own proxy has to have an http:// URL"};
    url.remove_prefix(end + 3);
  }
  Upstream upstream;
  if (const auto at = url.rfind('@'); at != std::string_view::npos) {
    upstream.credentials = concat("Proxy-Authorization: Basic ", base64(percent_decoded(url.substr(0, at))), "\r\n");
    url.remove_prefix(at + 1);
  }
  upstream.target = Target::split(url.substr(0, url.find('/')), 80).value_or(Target{});
  if (!upstream.target.has_valid_host()) throw RequestError{"the URL of the host's own proxy names no host"};
  return upstream;
}

std::optional<Upstream> Upstream::choose(const Variables& variables, bool is_tunnel, const Target& target,
                                         const std::optional<Address>& address) {
  auto url = value_of(variables, is_tunnel ? "https_proxy" : "http_proxy");
  if (url.empty()) url = value_of(variables, "all_proxy");
  const auto exempts = [&](const std::string& entry) { return is_exempt(entry, target, address); };
  // Another machine's loopback is not the one that a rule has named.
  const bool is_direct = url.empty() || (address && is_loopback(*address)) ||
                         std::ranges::any_of(split_at(value_of(variables, "no_proxy"), ", "), exempts);
  return is_direct ? std::nullopt : std::optional{parse(url)};
}

constexpr int kBadRequest = 400, kForbidden = 403, kTooMany = 429, kBadGateway = 502;
constexpr std::chrono::seconds kConnectTimeout{10}, kLingerTimeout{2};
constexpr std::size_t kMostAddresses = 4;
constexpr const char* kUnknownName = "the host cannot look up its name";

struct Failure {
  int status;
  std::string why;
};

std::vector<Address> own_addresses() {
  std::vector<Address> found;
  ifaddrs* first = nullptr;
  check(::getifaddrs(&first), "listing the host's addresses");
  for (const auto* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (const auto address = Address::of(entry->ifa_addr)) found.push_back(*address);
  }
  ::freeifaddrs(first);
  return found;
}

std::vector<Address> look_up(const std::string& host) {
  if (const auto address = Address::parse(host)) return {*address};
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  std::vector<Address> found;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return found;
  for (const auto* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = Address::of(entry->ai_addr)) found.push_back(*address);
  }
  ::freeaddrinfo(first);
  return found;
}

// To the first that answers. Throws RequestError.
std::pair<UniqueFd, Address> connect_to(std::span<const Address> addresses, std::uint16_t port) {
  std::string why = kUnknownName;
  for (const auto& address : addresses.first(std::min(addresses.size(), kMostAddresses))) {
    const SocketAddress where{address, port};
    UniqueFd socket{::socket(where.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    const timeval timeout{.tv_sec = kConnectTimeout.count(), .tv_usec = 0};
    if (socket && ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 &&
        ::connect(socket.get(), where.get(), where.size) == 0) {
      return {std::move(socket), address};
    }
    why = describe_errno(errno == EINPROGRESS ? ETIMEDOUT : errno);
  }
  throw RequestError{why};
}

// Most clients show only the status line of a refused CONNECT, so that has the reason too.
void answer(int guest, int status, const std::string& text) {
  const auto line = "thaw: " + printable(text);
  send_all(guest, concat("HTTP/1.1 ", status, ' ', line, "\r\nContent-Type: text/plain\r\nConnection: close\r\n",
                         "Content-Length: ", line.size() + 1, "\r\n\r\n", line, '\n'));
}

// Closing over a body that is still coming would reset the connection before the answer is read.
void part(int guest) {
  ::shutdown(guest, SHUT_WR);
  std::array<char, 4096> buffer{};
  for (const auto end = Clock::now() + kLingerTimeout; Clock::now() < end;) {
    if (becomes_readable(guest, end) && ::recv(guest, buffer.data(), buffer.size(), 0) <= 0) return;
  }
}

// One request, from its checks to its last byte.
class Exchange {
 public:
  Exchange(int guest, Request request, ConnectionLog& log)
      : guest_{guest}, request_{std::move(request)}, entry_{log, guest, request_.target.host, request_.target.port} {}

  // Returns false if the guest was answered with a failure.
  bool run(const Policy& policy, const Variables& variables) {
    const bool is_look_up = request_.target.port == 0;
    auto failure = is_look_up ? check_name(policy, variables) : check_target(policy);
    if (!failure && !is_look_up) failure = connect(variables);
    if (!failure) return (is_look_up ? confirm_name() : pass_on()), true;
    const bool was_allowed = failure->status == kBadGateway;
    entry_.note(was_allowed, "", failure->why);
    answer(guest_, failure->status,
           concat(was_allowed ? "cannot reach " : "refused ", request_.target.as_rule(), ": ", failure->why));
    return false;
  }

 private:
  bool is_tunnel() const { return request_.path.empty(); }

  // The guest learns only whether there is such a name. The host's own proxy may know one that the host does not.
  std::optional<Failure> check_name(const Policy& policy, const Variables& variables) {
    const auto& target = request_.target;
    if (const auto why = policy.refuse_look_up(target.host)) return Failure{kForbidden, *why};
    if (const auto& why = entry_.excess()) return Failure{kTooMany, *why};
    entry_.note(true, "", "its name was still being looked up");
    entry_.count(target.host.size(), 0);  // A name can carry data out.
    if (!look_up(target.host).empty() || Upstream::choose(variables, true, target, std::nullopt)) return std::nullopt;
    return Failure{kBadGateway, kUnknownName};
  }

  void confirm_name() {
    entry_.unlist();
    send_all(guest_, exec::kAgreement);
  }

  // The name is looked up once, and only the addresses that have passed are kept.
  std::optional<Failure> check_target(const Policy& policy) {
    const auto& target = request_.target;
    if (const auto why = policy.refuse_name(target)) return Failure{kForbidden, *why};
    if (const auto& why = entry_.excess()) return Failure{kTooMany, *why};
    entry_.note(true, "", "it was still being made");
    const auto found = look_up(target.host);
    auto refusal = found.empty() ? policy.refuse_address(target, std::nullopt) : std::nullopt;
    for (const auto& address : found) {
      const auto why = policy.refuse_address(target, address);
      if (!why) addresses_.push_back(address);
      if (!refusal) refusal = why;
    }
    has_refused_address_ = refusal.has_value();
    return addresses_.empty() && refusal ? std::optional{Failure{kForbidden, *refusal}} : std::nullopt;
  }

  std::optional<Failure> connect(const Variables& variables) {
    auto address = addresses_.empty() ? std::nullopt : std::optional{addresses_.front()};
    try {
      if (const auto upstream = Upstream::choose(variables, is_tunnel(), request_.target, address)) {
        connect_through(*upstream);
      } else {
        std::tie(outside_, address) = connect_to(addresses_, request_.target.port);
      }
    } catch (const RequestError& error) {
      return Failure{kBadGateway, error.what()};
    }
    entry_.note(true, address ? address->text() : "", "");
    return std::nullopt;
  }

  // It gets the name, since such proxies have rules by name; but not one that it could take to a refused address.
  // Only a request whose end is known goes to it as it is: after any other, the guest could ask it for more.
  void connect_through(const Upstream& upstream) {
    auto target = request_.target;
    if (has_refused_address_) target.host = addresses_.front().text();
    try {
      outside_ = connect_to(look_up(upstream.target.host), upstream.target.port).first;
      if (request_.body_bytes) {
        request_.path = concat("http://", target.text(), request_.path);
        request_.headers += upstream.credentials;
        return;
      }
      send_all(outside_.get(), concat("CONNECT ", target.text(), " HTTP/1.1\r\nHost: ", target.text(), "\r\n",
                                      upstream.credentials, "\r\n"));
      early_answer_ = read_agreement(outside_.get());
    } catch (const RequestError& error) {
      throw RequestError{"the host's own proxy failed: ", error.what()};
    }
  }

  void pass_on() {
    const auto limit = request_.body_bytes.value_or(UINT64_MAX);
    const auto body = request_.rest.substr(0, limit);
    const auto first = is_tunnel() ? body
                                   : concat(request_.method, ' ', request_.path, ' ', request_.version, "\r\n",
                                            request_.headers, "\r\n", body);
    if (!entry_.count(first.size(), early_answer_.size())) return;
    relay(
        guest_, outside_.get(), Flow{first, limit - body.size()},
        Flow{concat(is_tunnel() ? exec::kAgreement : "", early_answer_)},
        [this](std::size_t sent, std::size_t received) { return entry_.count(sent, received); },
        [this] { entry_.note_all_sent(); });
  }

  int guest_;
  Request request_;
  ConnectionLog::Entry entry_;
  std::vector<Address> addresses_;
  bool has_refused_address_ = false;
  UniqueFd outside_;
  std::string early_answer_;
};

}  // namespace

Egress::Egress(const ProxyConfig& config, ConnectionLog& log)
    : policy_{config.network, own_addresses()}, upstream_{config.upstream}, log_{log} {}

void Egress::serve(int guest) const {
  try {
    if (Exchange{guest, read_request(guest), log_}.run(policy_, upstream_)) return;
  } catch (const RequestError& error) {
    answer(guest, kBadRequest, error.what());
  }
  part(guest);
}

}  // namespace thaw::net
