#include <sys/socket.h>

#include <condition_variable>
#include <deque>

#include "base/units.h"
#include "guest/protocol/tunnel.h"
#include "sandbox/network/gateway.h"
#include "tests/support/fault_injection.h"
#include "tests/support/loopback.h"
#include "tests/support/matchers.h"

// The real proxy, with the test in the place of the guest and of the servers.
namespace thaw::test {
namespace {

using ::testing::_;

constexpr std::string_view kBlank = "\r\n\r\n";

class Proxied {
 public:
  explicit Proxied(Network network, Variables upstream = {})
      : gateway{built("bin/thaw-proxy"), {std::move(network), std::move(upstream)}, [this](int fd) { keep(fd); }} {}

  // The guest's end of the tunnel that the proxy has asked for.
  UniqueFd next_tunnel(std::uint16_t port = 0, int error = 0) {
    std::unique_lock held{mutex_};
    arrived_.wait(held, [this] { return !waiting_.empty(); });
    auto socket = std::move(waiting_.front());
    waiting_.pop_front();
    const auto expected = exec::pack(1, exec::Tunnel{port});
    EXPECT_EQ(receive(socket.get(), expected), expected);
    send_all(socket.get(), exec::pack(0, exec::Hello{}) + exec::pack(1, exec::Done{error}));
    return socket;
  }

  UniqueFd ask(const std::string& request) {
    auto socket = next_tunnel();
    send_all(socket.get(), request);
    return socket;
  }

  UniqueFd ask_for_tunnel(const std::string& target) { return ask(concat("CONNECT ", target, " HTTP/1.1", kBlank)); }
  std::string answer_to_tunnel(const std::string& target) { return receive(ask_for_tunnel(target).get(), "\r\n"); }
  std::vector<Connection> connections() { return gateway.traffic_since(started_).connections; }

 private:
  void keep(int socket) {
    const std::lock_guard held{mutex_};
    waiting_.push_back(duplicate(socket));
    arrived_.notify_one();
  }

  Clock::time_point started_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<UniqueFd> waiting_;

 public:
  net::Gateway gateway;
};

TEST(Proxy, CarriesATunnelBothWaysAndListsIt) {
  with_only_loopback([] {
    const SilentServer server;
    Proxied proxy{{.allow = {concat("localhost:", server.port())}}};
    const auto guest = proxy.ask(concat("CONNECT localhost:", server.port(), " HTTP/1.1", kBlank, "early "));
    EXPECT_EQ(receive(guest.get(), kBlank), concat("HTTP/1.1 200 OK", kBlank));
    send_all(guest.get(), "question");
    ::shutdown(guest.get(), SHUT_WR);
    auto outside = server.accept();
    EXPECT_EQ(receive(outside.get()), "early question");
    send_all(outside.get(), "answer");
    outside.reset();
    EXPECT_EQ(receive(guest.get()), "answer");
    EXPECT_THAT(proxy.connections(), ElementsAre(FieldsAre("localhost", server.port(), true, "127.0.0.1", "", 14, 6)));
  });
}

TEST(Proxy, SendsOnePlainRequestToTheHostThatItChecked) {
  with_only_loopback([] {
    const SilentServer server;
    Proxied proxy{{.allow = {server.address()}}};
    const auto guest = proxy.ask(concat("POST http://", server.address(), "/a?b HTTP/1.1\r\nHost: other\r\n",
                                        "Proxy-Authorization: x\r\nConnection: keep-alive\r\nContent-Length: 4", kBlank,
                                        "bodyGET http://other/ HTTP/1.1", kBlank));
    const auto outside = server.accept();
    EXPECT_EQ(receive(outside.get(), "body"), concat("POST /a?b HTTP/1.1\r\nHost: ", server.address(),
                                                     "\r\nConnection: close\r\nContent-Length: 4", kBlank, "body"));
    ::shutdown(outside.get(), SHUT_WR);
    EXPECT_EQ(receive(guest.get()), "");
    ::shutdown(guest.get(), SHUT_WR);
    EXPECT_EQ(receive(outside.get()), "");
  });
}

TEST(Proxy, TellsTheGuestAndTheCallerWhyItRefuses) {
  with_only_loopback([] {
    const SilentServer server;
    const auto closed = SilentServer{}.address();
    Proxied proxy{{.allow = {closed}}};
    const auto why = "no rule allows it; add " + server.address() + " to `allow`";
    EXPECT_EQ(proxy.answer_to_tunnel(server.address()),
              concat("HTTP/1.1 403 thaw: refused ", server.address(), ": ", why, "\r\n"));
    EXPECT_THAT(proxy.answer_to_tunnel(closed), StartsWith("HTTP/1.1 502 thaw: cannot reach"));
    EXPECT_FALSE(server.has_client());
    EXPECT_THAT(proxy.connections(), ElementsAre(FieldsAre("127.0.0.1", server.port(), false, "", why, 0, 0),
                                                 FieldsAre(_, _, true, "", "Connection refused", 0, 0)));
  });
}

TEST(Proxy, AnswersWhatIsNoRequestAndGoesOn) {
  with_only_loopback([] {
    Proxied proxy{{.always_proxy = true}};
    for (const auto& request :
         {concat("\x16\x03\x01", kBlank), concat("GET / HTTP/1.1", kBlank), concat("GET http://a@b/ HTTP/1.1", kBlank),
          concat("CONNECT a:99999 HTTP/1.1", kBlank), "GET http://a/ HTTP/1.1\r\nA: " + std::string(100 * kKiB, 'a')}) {
      EXPECT_THAT(receive(proxy.ask(request).get(), "\r\n"), StartsWith("HTTP/1.1 400 thaw: "));
    }
    EXPECT_THAT(proxy.answer_to_tunnel("example.org:443"), StartsWith("HTTP/1.1 403"));
  });
}

TEST(Proxy, ConfirmsOnlyAnAllowedNameThatExists) {
  with_only_loopback([] {
    Proxied proxy{{.allow = {"localhost:5432", "absent.invalid"}}};
    const auto answer = [&](const char* name) {
      return receive(proxy.ask(concat("RESOLVE ", name, " HTTP/1.1", kBlank)).get());
    };
    EXPECT_EQ(answer("localhost"), exec::kAgreement);
    EXPECT_THAT(answer("absent.invalid"), StartsWith("HTTP/1.1 502"));
    EXPECT_THAT(answer("other.invalid"), StartsWith("HTTP/1.1 403"));
    EXPECT_THAT(proxy.connections(), ElementsAre(FieldsAre("absent.invalid", 0, true, "", _, _, 0),
                                                 FieldsAre("other.invalid", 0, false, "", _, 0, 0)));
  });
}

TEST(Proxy, ThatCannotStartIsAnError) {
  EXPECT_THAT(error_of([] { net::Gateway{"/bin/false", {}, {}}; }), StartsWith("the proxy exited"));
}

TEST(Proxy, BoundsConnectionsAndBytes) {
  with_only_loopback([] {
    const SilentServer server;
    Proxied proxy{{.allow = {server.address()}, .connection_limit = 1, .byte_limit = 100}};
    const auto guest = proxy.ask_for_tunnel(server.address());
    receive(guest.get(), kBlank);
    EXPECT_THAT(proxy.answer_to_tunnel(server.address()), HasSubstr("`connection_limit`"));
    const auto outside = server.accept();
    send_all(outside.get(), std::string(200, 'a'));
    EXPECT_LE(receive(guest.get()).size(), 100U);
    EXPECT_THAT(proxy.answer_to_tunnel(server.address()), HasSubstr("`byte_limit`"));
    EXPECT_THAT(proxy.connections().at(0).problem, HasSubstr("`byte_limit`"));
  });
}

TEST(Proxy, GoesThroughTheHostsOwnProxy) {
  with_only_loopback([] {
    const SilentServer upstream;
    const auto url = concat("http://me:p%40ss@", upstream.address(), '/');
    const auto credentials = "Proxy-Authorization: Basic " + base64("me:p@ss");
    Proxied proxy{{.allow = {"*.example.org"}},
                  {{"http_proxy", url}, {"https_proxy", url}, {"no_proxy", "a.test, .direct.example.org"}}};
    const auto guest = proxy.ask_for_tunnel("www.example.org:443");
    const auto outside = upstream.accept();
    EXPECT_EQ(receive(outside.get(), kBlank),
              concat("CONNECT www.example.org:443 HTTP/1.1\r\nHost: www.example.org:443\r\n", credentials, kBlank));
    send_all(outside.get(), concat("HTTP/1.1 200 Fine", kBlank, "hello"));
    EXPECT_EQ(receive(guest.get(), "hello"), concat("HTTP/1.1 200 OK", kBlank, "hello"));

    const auto plain = proxy.ask(concat("GET http://www.example.org/a HTTP/1.1", kBlank));
    EXPECT_THAT(receive(upstream.accept().get(), kBlank),
                AllOf(StartsWith("GET http://www.example.org:80/a "), HasSubstr(credentials)));

    EXPECT_THAT(proxy.answer_to_tunnel("direct.example.org:443"), HasSubstr("cannot look up its name"));
    EXPECT_THAT(proxy.answer_to_tunnel("example.net:443"), StartsWith("HTTP/1.1 403"));
    EXPECT_FALSE(upstream.has_client());
  });
}

TEST(Proxy, LeadsAPublishedPortInForAsLongAsItLives) {
  with_only_loopback([] {
    std::optional<Proxied> proxy{Network{.publish = {{.guest_port = 80}}}};
    const auto published = proxy->gateway.network().publish;
    const auto port = published.at(0).host_port;
    const auto unlucky = connect_to_loopback(port);
    proxy->next_tunnel(80, ECONNREFUSED);
    EXPECT_EQ(receive(unlucky.get()), "");

    const auto client = connect_to_loopback(port);
    send_all(client.get(), "knock");
    const auto guest = proxy->next_tunnel(80);
    EXPECT_EQ(receive(guest.get(), "knock"), "knock");
    send_all(guest.get(), "who");
    EXPECT_EQ(receive(client.get(), "who"), "who");

    EXPECT_THAT(error_of([&] { Proxied{{.publish = published}}; }), HasSubstr("Address already in use"));
    proxy.reset();
    EXPECT_EQ(receive(client.get()), "");
    EXPECT_FALSE(connect_to_loopback(port));
  });
}

}  // namespace
}  // namespace thaw::test
