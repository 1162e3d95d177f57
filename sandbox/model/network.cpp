#include "thaw/network.h"

#include "sandbox/model/policy.h"
#include "sandbox/model/proxy_messages.h"

namespace thaw {

std::string PublishedPort::text() const { return concat(net::Target{address, host_port}.text(), ':', guest_port); }

PublishedPort parse_published_port(std::string_view text) {
  auto rest = text.ends_with("/tcp") ? text.substr(0, text.size() - 4) : text;
  const auto take_last = [&rest] {
    const auto colon = rest.rfind(':');
    const auto last = rest.substr(colon + 1);
    rest = rest.substr(0, colon == std::string_view::npos ? 0 : colon);
    return last;
  };
  const auto guest_port = net::parse_port(take_last());
  const auto host = rest.empty() ? std::nullopt : std::optional{take_last()};
  const auto host_port = !host ? guest_port : host == "0" ? 0 : net::parse_port(*host);
  if (rest.starts_with('[') && rest.ends_with(']')) rest = rest.substr(1, rest.size() - 2);
  const auto address = net::Address::parse(rest.empty() || rest == "localhost" ? "127.0.0.1" : rest);
  if (!guest_port || !host_port || !address) {
    throw RequestError{"`publish`: ", quote(text), " is not [[ADDRESS:]HOSTPORT:]PORT, as in 8000 or 0.0.0.0:8080:80"};
  }
  return {.address = address->text(), .host_port = *host_port, .guest_port = *guest_port};
}

std::string ForwardedPort::text() const { return concat(guest_port, ':', net::Target{host, host_port}.text()); }

ForwardedPort parse_forwarded_port(std::string_view text) {
  const auto colon = text.find(':');
  const auto guest_port = net::parse_port(text.substr(0, colon));
  const auto target = net::Target::split(text.substr(colon + 1)).value_or(net::Target{});
  if (!guest_port || target.port == 0 || !target.has_valid_host()) {
    throw RequestError{"`forward`: ", quote(text), " is not PORT:HOST:HOSTPORT, as in 5432:db.internal:5432"};
  }
  return {*guest_port, target.host, target.port};
}

std::vector<std::string> connection_problems(const Outcome& outcome) {
  constexpr std::size_t kMost = 5;
  std::vector<std::string> lines;
  if (!outcome.connections) return lines;
  for (const auto& connection : *outcome.connections) {
    if (connection.problem.empty() || lines.size() == kMost) continue;
    auto line = printable(concat(connection.allowed ? "trouble with the connection to " : "refused a connection to ",
                                 net::Target{connection.host, connection.port}.as_rule(), ": ", connection.problem));
    if (std::ranges::count(lines, line) == 0) lines.push_back(std::move(line));
  }
  return lines;
}

void check_network(const Network& network) {
  const net::Policy checked{network};
  for (const auto& port : network.publish) parse_published_port(port.text());
  if (network.publish.size() > net::kMaxPorts) throw RequestError{"`publish`: give at most ", net::kMaxPorts, " ports"};
  if (network.forward.size() > net::kMaxPorts) throw RequestError{"`forward`: give at most ", net::kMaxPorts, " ports"};
  for (const auto& port : network.forward) {
    parse_forwarded_port(port.text());
    if (port.guest_port == exec::kProxyPort)
      throw RequestError{"`forward`: the port ", port.guest_port, " is the proxy's; give another"};
    if (std::ranges::count(network.forward, port.guest_port, &ForwardedPort::guest_port) > 1) {
      throw RequestError{"`forward`: the port ", port.guest_port, " is given twice"};
    }
  }
  if (network.connection_limit == 0 || network.connection_limit > net::kMaxOutgoing) {
    throw RequestError{"`connection_limit`: give a number from 1 to ", net::kMaxOutgoing};
  }
}

}  // namespace thaw
