#include "sandbox/model/policy.h"

#include <random>

#include "base/text.h"
#include "tests/support/matchers.h"

// Nothing here looks a name up, or makes a connection.
namespace thaw::test {
namespace {

using net::Address;
using Rules = std::vector<std::string>;

constexpr const char* kPublic = "203.0.113.7";

// Why the target is refused if its name leads to `address`; or "allowed".
std::string verdict(const Network& network, const std::string& target, const std::string& address = kPublic) {
  const net::Policy policy{network, {Address::parse("198.51.100.1").value()}};
  const auto where = net::Target::split(target, 443).value();
  if (const auto why = policy.refuse_name(where)) return *why;
  return policy.refuse_address(where, Address::parse(Address::parse(where.host) ? where.host : address))
      .value_or("allowed");
}

bool allows(const Rules& rules, const std::string& target, const std::string& address = kPublic) {
  return verdict({.allow = rules}, target, address) == "allowed";
}

TEST(Policy, WithoutARuleRefusesAndNamesTheRemedy) {
  EXPECT_EQ(verdict({}, "example.org"), "no rule allows it; add example.org:443 to `allow`");
}

TEST(Policy, ANameStandsForItselfAlone) {
  for (const char* target : {"example.org", "example.org:80", "EXAMPLE.org", "example.org.:22"})
    EXPECT_TRUE(allows({"Example.Org"}, target)) << target;
  for (const char* target : {"a.example.org", "anexample.org", "example.org.test", "org", kPublic})
    EXPECT_FALSE(allows({"example.org"}, target)) << target;
}

TEST(Policy, ANameThatOnlyAnUpstreamProxyKnowsNeedsARuleOfItsOwn) {
  EXPECT_THAT(verdict({.allow = {"*"}}, "wiki.internal", ""), HasSubstr("add wiki.internal:443 to"));
  EXPECT_TRUE(allows({"*", "*.internal"}, "wiki.internal", ""));
}

TEST(Policy, APatternStandsForWhatIsBelowIt) {
  for (const char* target : {"a.example.org", "a.b.example.org"}) EXPECT_TRUE(allows({"*.example.org"}, target));
  for (const char* target : {"example.org", "anexample.org", ".example.org", "a/b.example.org", "a@b.example.org"})
    EXPECT_FALSE(allows({"*.example.org"}, target)) << target;
}

TEST(Policy, APortNarrowsEachKindOfRule) {
  for (const char* host : {"example.org", "*.org", "*"}) {
    EXPECT_TRUE(allows({concat(host, ":80")}, "example.org:80"));
    EXPECT_FALSE(allows({concat(host, ":80")}, "example.org:81"));
  }
  EXPECT_TRUE(allows({"203.0.113.0/24:80"}, "203.0.113.255:80"));
  EXPECT_FALSE(allows({"203.0.113.0/24:80"}, "203.0.113.255:81"));
  EXPECT_FALSE(allows({"203.0.113.0/24:80"}, "203.0.114.0:80"));
  EXPECT_TRUE(allows({"[2001:db8::/32]:80"}, "[2001:db8::1]:80"));
}

// Its look-up would carry the name out.
TEST(Policy, ARangeAloneLetsNoNamePass) { EXPECT_FALSE(allows({"203.0.113.0/24"}, "example.org")); }

TEST(Policy, NoWideRuleReachesASpecialAddressInAnySpelling) {
  const Rules wide{"*", "example.org", "0.0.0.0/0", "::/0"};
  for (const std::string address : {"127.0.0.1",
                                    "127.255.0.9",
                                    "::1",
                                    "::",
                                    "0.0.0.0",
                                    "10.1.2.3",
                                    "172.31.255.255",
                                    "192.168.0.1",
                                    "100.64.0.1",
                                    "169.254.169.254",
                                    "168.63.129.16",
                                    "fd00:ec2::254",
                                    "fe80::1",
                                    "ff02::1",
                                    "224.0.0.1",
                                    "255.255.255.255",
                                    "::ffff:127.0.0.1",
                                    "::ffff:a9fe:a9fe",
                                    "::7f00:1",
                                    "64:ff9b::a00:1",
                                    "2002:7f00:1::",
                                    "198.51.100.1"}) {
    EXPECT_THAT(verdict({.allow = wide}, "example.org", address), HasSubstr("which a rule has to name")) << address;
    EXPECT_FALSE(allows(wide, net::Target{address, 80}.text())) << address;
  }
  for (const char* address : {"172.32.0.0", "11.0.0.0", "2001:db8::1", "64:ff9b::cb00:7107"})
    EXPECT_TRUE(allows(wide, "example.org", address)) << address;
}

TEST(Policy, ARuleThatNamesASpecialAddressReachesOnlyThat) {
  EXPECT_TRUE(allows({"10.0.0.0/8"}, "10.1.2.3"));
  EXPECT_TRUE(allows({"wiki.internal", "10.1.2.3"}, "wiki.internal", "10.1.2.3"));
  EXPECT_FALSE(allows({"wiki.internal", "10.1.2.3"}, "wiki.internal", "10.1.2.4"));
  EXPECT_FALSE(allows({"wiki.internal", "10.1.2.3:80"}, "wiki.internal:81", "10.1.2.3"));
  EXPECT_TRUE(allows({"localhost:80"}, "localhost:80", "::1"));
  EXPECT_FALSE(allows({"localhost:80"}, "localhost:80", "10.1.2.3"));
}

TEST(Policy, ACallersRulesOnlyNarrow) {
  const Network denying{.allow = {"*"}, .deny = {"*.example.org", "192.0.2.0/24"}};
  EXPECT_EQ(verdict(denying, "example.org"), "allowed");
  EXPECT_EQ(verdict(denying, "a.example.org"), "a rule denies it");
  EXPECT_EQ(verdict(denying, "example.org", "192.0.2.1"), "a rule denies it");
  const Network narrowed{.allow = {"*.org"}, .only = Rules{"example.org", "example.net", "10.0.0.0/8"}};
  EXPECT_EQ(verdict(narrowed, "example.org"), "allowed");
  for (const char* target : {"other.org", "example.net", "10.0.0.1"}) EXPECT_NE(verdict(narrowed, target), "allowed");
  EXPECT_NE(verdict(narrowed, "example.org", "10.0.0.1"), "allowed");
}

TEST(Policy, ARangeHoldsWhatItsMaskSays) {
  std::mt19937 random{6};
  const auto text = [](std::uint32_t n) {
    return concat(n >> 24, '.', n >> 16 & 255, '.', n >> 8 & 255, '.', n & 255);
  };
  for (int round = 0; round < 1000; ++round) {
    const auto first = static_cast<std::uint32_t>(random());
    const auto bits = random() % 33, flipped = random() % 32;
    const auto range = net::Range::parse(concat(text(first), '/', bits)).value();
    EXPECT_EQ(range.holds(Address::parse(text(first ^ (0x80000000U >> flipped))).value()), flipped >= bits);
  }
}

TEST(Policy, TheGuestKeepsItsOwnLoopbackUnlessARuleNamesTheHosts) {
  using ::testing::Contains;
  const auto kept = [](const Rules& rules, std::uint32_t revision = exec::kRevision) {
    return net::Policy{{.allow = rules}}.not_for_the_proxy(revision);
  };
  EXPECT_THAT(kept({"*", "0.0.0.0/0", "127.0.0.1:80", "localhost:81"}),
              ::testing::IsSupersetOf({"localhost", "127.0.0.1", "127.0.1.1", "::1", "127.0.0.0/8", "198.18.0.2"}));
  EXPECT_THAT(kept({"127.0.0.1"}),
              AllOf(Contains("localhost"), Not(Contains("127.0.0.1")), Not(Contains("127.0.0.0/8"))));
  EXPECT_THAT(kept({"127.0.0.1:80"}, 2), ElementsAre("localhost", "127.0.1.1", "::1", "0.0.0.0", "sandbox"));
}

TEST(Policy, OnlyALoopbackAddressWithAPortLeadsOutOfTheGuest) {
  const net::Policy policy{
      {.allow = {"localhost", "127.0.0.0/8:1", "10.0.0.1:2", "127.0.0.9:3", "localhost:4", "[::1]:4"},
       .forward = {{5, "db.internal", 6}}}};
  EXPECT_THAT(policy.forwards(),
              ElementsAre(FieldsAre("127.0.0.1", 5, "db.internal:6"), FieldsAre("::1", 5, "db.internal:6"),
                          FieldsAre("127.0.0.9", 3, "127.0.0.9:3"), FieldsAre("127.0.0.1", 4, "localhost:4"),
                          FieldsAre("::1", 4, "localhost:4")));
}

TEST(Policy, AForwardAllowsOnePlaceAndNothingElse) {
  Network network{.forward = {{1, "db.internal", 443}, {2, "10.0.0.9", 80}}};
  EXPECT_EQ(verdict(network, "db.internal", "10.1.2.3"), "allowed");
  EXPECT_THAT(verdict(network, "db.internal", "169.254.169.254"), HasSubstr("link-local"));
  EXPECT_THAT(verdict(network, "db.internal:444", "10.1.2.3"), HasSubstr("no rule allows it"));
  EXPECT_THAT(verdict(network, "10.1.2.3", "10.1.2.3"), HasSubstr("no rule allows it"));
  EXPECT_THAT(verdict(network, "10.0.0.9:443", "10.0.0.9"), HasSubstr("no rule allows it"));
  network.only = Rules{"example.org"};
  EXPECT_THAT(verdict(network, "db.internal", "10.1.2.3"), HasSubstr("own rules"));
}

TEST(Policy, ANameIsLookedUpIfSomePortOfItIsAllowed) {
  const net::Policy policy{{.allow = {"a.org:5432", "*.b.org", "c.org", "10.0.0.0/8"},
                            .deny = {"x.b.org", "y.b.org:80"},
                            .only = Rules{"a.org", "*.b.org:22"}}};
  for (const char* name : {"a.org", "y.b.org"}) EXPECT_EQ(policy.refuse_look_up(name), std::nullopt) << name;
  for (const char* name : {"b.org", "x.b.org", "c.org", "secret.a.org"})
    EXPECT_TRUE(policy.refuse_look_up(name)) << name;
  EXPECT_EQ(policy.refuse_look_up("d.org"), "no rule allows it; add d.org to `allow`");
}

TEST(ForwardedPort, NamesBothEnds) {
  EXPECT_THAT(parse_forwarded_port("1:DB.internal:2"), FieldsAre(1, "db.internal", 2));
  EXPECT_EQ(parse_forwarded_port("1:[::1]:2").text(), "1:[::1]:2");
  for (const char* text :
       {"", "80", "80:81", "80:a.org", "a.org:80", "0:a.org:80", "80:*.org:80", "80:a b:80", "80:a:65536"}) {
    EXPECT_THAT(error_of([&] { parse_forwarded_port(text); }), HasSubstr("is not PORT:HOST:HOSTPORT")) << text;
  }
  EXPECT_THAT(error_of([] { check_network({.forward = {{1, "a", 2}, {1, "b", 2}}}); }), HasSubstr("given twice"));
  EXPECT_THAT(error_of([] { check_network({.forward = {{exec::kProxyPort, "a", 2}}}); }), HasSubstr("the proxy's"));
}

TEST(Policy, RefusesARuleThatCouldBeMisread) {
  for (const char* rule : {"", "a b", "a*.org", "*.", "*.:443", "*.*.org", "10.0.0", "010.0.0.1", "10.0.0.0/33",
                           "a.org:0", "a.org:65536", "a.org/path", "[::1", "a..org"}) {
    EXPECT_THAT(error_of([&] { check_network({.allow = {rule}}); }), HasSubstr("is no rule")) << rule;
  }
  EXPECT_THAT(error_of([] { check_network({.allow = {"https://example.org"}}); }), HasSubstr("give only its host"));
}

TEST(PublishedPort, IsOnLoopbackUnlessToldOtherwise) {
  EXPECT_THAT(parse_published_port("80"), FieldsAre("127.0.0.1", 80, 80));
  EXPECT_EQ(parse_published_port("0:80").text(), "127.0.0.1:0:80");
  EXPECT_THAT(parse_published_port("0:80/tcp"), FieldsAre("127.0.0.1", 0, 80));
  EXPECT_THAT(parse_published_port("0.0.0.0:8080:80"), FieldsAre("0.0.0.0", 8080, 80));
  EXPECT_EQ(parse_published_port("[::1]:8080:80").text(), "[::1]:8080:80");
  for (const char* text : {"", "0", "http", "80:", "1:65536", "example.org:1:2", "53/udp"})
    EXPECT_THAT(error_of([&] { parse_published_port(text); }), HasSubstr("`publish`")) << text;
}

}  // namespace
}  // namespace thaw::test
