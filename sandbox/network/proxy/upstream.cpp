#include "sandbox/network/proxy/upstream.h"

#include <algorithm>

#include "base/error.h"

namespace thaw::net {
namespace {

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

}  // namespace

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

}  // namespace thaw::net
