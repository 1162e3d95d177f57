#include "sandbox/model/policy.h"

#include <algorithm>

#include "base/error.h"

namespace thaw::net {
namespace {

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
  return address ? range_ && range_->holds(*address) && is_loopback(range_->first) : name_ == host;
}

Policy::Policy(const Network& network, std::vector<Address> own)
    : allow_{rules_of(network.allow)}, deny_{rules_of(network.deny)}, own_{std::move(own)} {
  if (network.only) only_ = rules_of(*network.only);
}

std::optional<std::string> Policy::refuse_name(const Target& target) const {
  if (!target.has_valid_host()) return "that is no host's name";
  const auto address = Address::parse(target.host);
  if (!any_matches(allow_, target, address)) return concat("no rule allows it; add ", target.text(), " to `allow`");
  if (any_matches(deny_, target, address)) return "a rule denies it";
  const auto may_match = [&](const Rule& rule) {
    return rule.matches(target, address) || (!address && rule.is_range());
  };
  if (only_ && std::ranges::none_of(*only_, may_match)) return "the sandbox's own rules do not allow it";
  return std::nullopt;
}

std::optional<std::string> Policy::refuse_address(const Target& target, const std::optional<Address>& address) const {
  const auto real = address ? std::optional{untranslated(*address)} : std::nullopt;
  if (any_matches(deny_, target, address) || any_matches(deny_, target, real)) return "a rule denies it";
  if (only_ && !any_matches(*only_, target, real)) return "the sandbox's own rules do not allow it";
  return real ? refuse_special(target, *real) : std::nullopt;
}

std::optional<std::string> Policy::refuse_special(const Target& target, const Address& address) const {
  auto block = block_of(address);
  if (!block && std::ranges::count(own_, address) != 0) block = {Range{address}, "the host's own address"};
  const auto is_named = [&](const Rule& rule) { return rule.singles_out(target, address, block->first); };
  if (!block || std::ranges::any_of(allow_, is_named)) return std::nullopt;
  return concat(address.text(), " is ", block->second, ", which a rule has to name; add ",
                Target{address.text(), target.port}.text(), " to `allow`");
}

std::vector<std::string> Policy::names_kept_by_guest() const {
  std::vector<std::string> names{"localhost", "127.0.0.1", "::1", "0.0.0.0", "sandbox"};
  std::erase_if(names, [this](const std::string& name) {
    return std::ranges::any_of(allow_, [&](const Rule& rule) { return rule.mentions(name); });
  });
  return names;
}

}  // namespace thaw::net
