#include "sandbox/model/policy.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace thaw::net {
namespace {

constexpr std::size_t kMaxName = 253;

constexpr std::string_view kLoopback = "a loopback address", kPrivate = "a private address",
                           kLinkLocal = "a link-local address", kReserved = "a reserved address";

struct Block {
  std::string_view range, kind;
};

// The first that holds an address counts. Of IPv6, all but 2000::/3 is reserved too.
constexpr auto kBlocks = std::to_array<Block>({
    {"127.0.0.0/8", kLoopback},
    {"::1", kLoopback},
    {"10.0.0.0/8", kPrivate},
    {"172.16.0.0/12", kPrivate},
    {"192.168.0.0/16", kPrivate},
    {"100.64.0.0/10", kPrivate},
    {"fc00::/7", kPrivate},
    {"169.254.0.0/16", kLinkLocal},
    {"fe80::/10", kLinkLocal},
    {"168.63.129.16", kLinkLocal},  // Where Azure's machines find their host.
    {"0.0.0.0/8", kReserved},       // Linux takes 0.0.0.0 for loopback.
    {"192.0.0.0/24", kReserved},
    {"198.18.0.0/15", kReserved},
    {"224.0.0.0/3", kReserved},
    {"2001::/32", kReserved},  // These two are tunnels to any address of IPv4.
    {"2002::/16", kReserved},
});

Range range_of(std::string_view text) { return Range::parse(text).value_or(Range{}); }

// A network without IPv4 reaches such an address through this prefix.
Address untranslated(Address address) {
  if (range_of("64:ff9b::/96").holds(address))
    std::copy_n(range_of("0.0.0.0").first.bytes.begin(), 12, address.bytes.begin());
  return address;
}

std::optional<std::pair<Range, std::string_view>> block_of(const Address& address) {
  for (const auto& [text, kind] : kBlocks) {
    if (const auto range = range_of(text); range.holds(address)) return std::pair{range, kind};
  }
  if (address.is_four() || range_of("2000::/3").holds(address)) return std::nullopt;
  return std::pair{Range{address}, kReserved};
}

std::vector<Rule> rules_of(const std::vector<std::string>& texts) { return {texts.begin(), texts.end()}; }

bool any_matches(const std::vector<Rule>& rules, const Target& target, const std::optional<Address>& address) {
  return std::ranges::any_of(rules, [&](const Rule& rule) { return rule.matches(target, address); });
}

}  // namespace

std::optional<std::uint16_t> parse_port(std::string_view text) {
  const auto number = parse_number(text).value_or(0);
  return number == 0 || number > UINT16_MAX ? std::nullopt : std::optional{static_cast<std::uint16_t>(number)};
}

std::optional<Target> Target::split(std::string_view text, std::uint16_t usual_port) {
  const bool has_brackets = text.starts_with('[');
  auto end = std::ranges::count(text, ':') == 1 ? text.find(':') : text.size();
  if (has_brackets) end = text.find(']') + 1;
  if (end == 0 || (end < text.size() && text[end] != ':')) return std::nullopt;
  auto host = has_brackets ? text.substr(1, end - 2) : text.substr(0, end);
  if (host.ends_with('.')) host.remove_suffix(1);
  const auto port = end == text.size() ? usual_port : parse_port(text.substr(end + 1));
  return port ? std::optional{Target{lower_case(host), *port}} : std::nullopt;
}

bool Target::has_valid_host() const {
  if (Address::parse(host)) return true;
  return !host.empty() && host.size() <= kMaxName && concat('.', host, '.').find("..") == std::string::npos &&
         host.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") == std::string::npos;
}

std::string Target::text() const {
  return host.find(':') == std::string::npos ? concat(host, ':', port) : concat('[', host, "]:", port);
}

std::string Target::as_rule() const { return port == 0 ? host : text(); }

bool is_loopback(const Address& address) {
  const auto block = block_of(address);
  return block && block->second == kLoopback;
}

Rule::Rule(std::string_view text) {
  if (text.find("://") != std::string_view::npos)
    throw RequestError{"`allow`: ", quote(text), " is a URL; give only its host"};
  const auto target = Target::split(text).value_or(Target{});
  port_ = target.port;
  range_ = Range::parse(target.host);
  if (range_) return;
  name_ = target.host;
  const Target plain{name_.starts_with("*.") ? name_.substr(2) : name_};
  const bool is_numeric = plain.host.find_first_not_of("0123456789.") == std::string::npos;
  const bool is_any = name_ == "*" && text.find('.') == std::string_view::npos;  // As `*.$UNSET` must not be.
  if (is_any || (plain.has_valid_host() && !is_numeric)) return;
  throw RequestError{"`allow`: ", quote(text),
                     " is no rule; give HOST[:PORT], as in example.org, *.example.org:443, 10.0.0.0/8 or [::1]:80"};
}

bool Rule::matches(const Target& target, const std::optional<Address>& address) const {
  if (!has_port(target.port)) return false;
  if (range_) return address && range_->holds(*address) && range_->first.is_four() == address->is_four();
  return name_.starts_with('*') ? target.host.ends_with(name_.substr(1)) : target.host == name_;
}

bool Rule::singles_out(const Target& target, const Address& address, const Range& block) const {
  return matches(target, address) && (range_ ? block.holds(*range_) : name_ == "localhost" && is_loopback(address));
}

bool Rule::mentions(const std::string& host) const {
  const auto address = Address::parse(host);
  return address ? range_ && range_->holds(*address) && is_on_loopback() : name_ == host;
}

bool Rule::is_on_loopback() const { return range_ && is_loopback(range_->first); }

std::optional<Target> Rule::loopback_port() const {
  const bool is_one_address = range_ && range_->bits == Range{}.bits && is_on_loopback();
  if (port_ == 0 || port_ == exec::kProxyPort || (name_ != "localhost" && !is_one_address)) return std::nullopt;
  return Target{range_ ? range_->first.text() : name_, port_};
}

Policy::Policy(const Network& network, std::vector<Address> own)
    : allow_{rules_of(network.allow)}, deny_{rules_of(network.deny)}, forward_{network.forward}, own_{std::move(own)} {
  if (network.only) only_ = rules_of(*network.only);
}

std::optional<std::string> Policy::refuse_name(const Target& target) const {
  if (!target.has_valid_host()) return "that is no host's name";
  const auto address = Address::parse(target.host);
  if (!any_matches(allow_, target, address) && !is_forwarded(target))
    return concat("no rule allows it; add ", target.as_rule(), " to `allow`");
  if (any_matches(deny_, target, address)) return "a rule denies it";
  const auto may_match = [&](const Rule& rule) {
    return rule.matches(target, address) || (!address && rule.is_range());
  };
  if (only_ && std::ranges::none_of(*only_, may_match)) return "the sandbox's own rules do not allow it";
  return std::nullopt;
}

std::optional<std::string> Policy::refuse_look_up(const std::string& host) const {
  std::set<std::uint16_t> ports;
  for (const auto& rule : allow_) ports.insert(rule.port());
  for (const auto& port : forward_) ports.insert(port.host_port);
  for (const auto& rule : only_.value_or(std::vector<Rule>{})) ports.insert(rule.port());
  const bool passes = std::ranges::any_of(ports, [&](std::uint16_t port) { return !refuse_name({host, port}); });
  return passes ? std::nullopt : refuse_name({host});
}

bool Policy::is_forwarded(const Target& target) const {
  return std::ranges::any_of(forward_,
                             [&](const auto& port) { return Target{lower_case(port.host), port.host_port} == target; });
}

std::optional<std::string> Policy::refuse_address(const Target& target, const std::optional<Address>& address) const {
  const auto real = address ? std::optional{untranslated(*address)} : std::nullopt;
  if (any_matches(deny_, target, address) || any_matches(deny_, target, real)) return "a rule denies it";
  if (only_ && !any_matches(*only_, target, real)) return "the sandbox's own rules do not allow it";
  if (real) return refuse_special(target, *real);
  const auto names_it = [&](const Rule& rule) { return !rule.is_any() && rule.matches(target, std::nullopt); };
  if (std::ranges::any_of(allow_, names_it) || is_forwarded(target)) return std::nullopt;
  return concat("the host cannot look up its name, so a rule has to name it; add ", target.text(), " to `allow`");
}

std::optional<std::string> Policy::refuse_special(const Target& target, const Address& address) const {
  auto block = block_of(address);
  if (!block && std::ranges::count(own_, address) != 0) block = {Range{address}, "the host's own address"};
  const auto is_named = [&](const Rule& rule) { return rule.singles_out(target, address, block->first); };
  if (!block || std::ranges::any_of(allow_, is_named)) return std::nullopt;
  // A name may have any answer, so it does not lead to a cloud's metadata.
  const bool is_for_servers = block->second != kLinkLocal && block->second != kReserved;
  if (is_forwarded(target) && (is_for_servers || Address::parse(target.host))) return std::nullopt;
  return concat(address.text(), " is ", block->second, ", which a rule has to name; add ",
                Target{address.text(), target.port}.text(), " to `allow`");
}

std::vector<exec::Forward> Policy::forwards() const {
  std::vector<exec::Forward> all;
  const auto add = [&](const Target& inside, const Target& target) {
    for (const auto& address :
         inside.host == "localhost" ? std::vector<std::string>{"127.0.0.1", "::1"} : std::vector{inside.host}) {
      const auto is_same = [&](const exec::Forward& one) { return one.address == address && one.port == inside.port; };
      if (std::ranges::none_of(all, is_same)) all.push_back({address, inside.port, target.text()});
    }
  };
  for (const auto& port : forward_) add({"localhost", port.guest_port}, {port.host, port.host_port});
  for (const auto& rule : allow_) {
    if (const auto port = rule.loopback_port()) add(*port, *port);
  }
  return all;
}

// A rule about loopback that gets no forward can take effect only through the proxy. The private ranges may be the
// guest's own, as for its containers; where they are not, its router takes them to the same check.
std::vector<std::string> Policy::not_for_the_proxy(std::uint32_t init_revision) const {
  const bool has_router = init_revision >= exec::kRoutingRevision;
  const auto needs_proxy = [&](const std::string& name) {
    return std::ranges::any_of(
        allow_, [&](const Rule& rule) { return rule.mentions(name) && !(has_router && rule.loopback_port()); });
  };
  std::vector<std::string> names{"localhost", "127.0.0.1", "127.0.1.1", "::1", "0.0.0.0", "sandbox"};
  std::erase_if(names, needs_proxy);
  if (!has_router) return names;
  names.insert(names.end(), {exec::kGuestAddress, "198.18.0.0/15", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"});
  if (std::ranges::none_of(allow_, [](const Rule& rule) { return rule.is_on_loopback() && !rule.loopback_port(); })) {
    names.emplace_back("127.0.0.0/8");
  }
  return names;
}

}  // namespace thaw::net
