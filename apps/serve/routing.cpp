#include "apps/serve/routing.h"

namespace thaw::serve {
namespace {

std::string_view without_port(std::string_view host) { return host.substr(0, host.rfind(':')); }

std::uint16_t read_port(std::string_view text) {
  const auto port = parse_number(text).value_or(0);
  if (port == 0 || port > UINT16_MAX) throw http::Error{400, quote(text), " is not a port"};
  return static_cast<std::uint16_t>(port);
}

}  // namespace

// The name in `Host` comes first, so that a guest's page cannot send a browser on to another sandbox.
std::optional<GuestAddress> guest_address_of(const http::Head& head, std::string_view domain) {
  const auto host = lower_case(without_port(head.header("Host")));
  const auto dash = host.find('-'), dot = host.find('.');
  if (dot != std::string::npos && dash < dot && parse_number(host.substr(0, dash)) &&
      http::same_but_for_case(host.substr(dot + 1), without_port(domain))) {
    return GuestAddress{host.substr(dash + 1, dot - dash - 1), read_port(host.substr(0, dash))};
  }
  const auto id = head.header("E2b-Sandbox-Id"), port = head.header("E2b-Sandbox-Port");
  if (id.empty()) return std::nullopt;
  return GuestAddress{std::string{id}, port.empty() ? kEnvdPort : read_port(port)};
}

std::optional<std::string> match_path(std::string_view pattern, std::string_view path) {
  const auto gap = pattern.find("{}");
  if (gap == std::string_view::npos) return pattern == path ? std::optional<std::string>{""} : std::nullopt;
  const auto before = pattern.substr(0, gap), after = pattern.substr(gap + 2);
  if (path.size() <= before.size() + after.size() || !path.starts_with(before) || !path.ends_with(after))
    return std::nullopt;
  const auto subject = path.substr(before.size(), path.size() - before.size() - after.size());
  return subject.find('/') == std::string_view::npos ? std::optional{percent_decoded(subject)} : std::nullopt;
}

std::optional<FoundRoute> find_route(const http::Head& head, std::initializer_list<Routes> tables) {
  for (const auto& table : tables) {
    for (const auto& route : table) {
      auto subject = route.method == head.method ? match_path(route.pattern, head.path()) : std::nullopt;
      if (subject) return FoundRoute{route, std::move(*subject)};
    }
  }
  return std::nullopt;
}

}  // namespace thaw::serve
