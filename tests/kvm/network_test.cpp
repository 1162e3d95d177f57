#include <sys/socket.h>

#include <future>

#include "base/io.h"
#include "base/socket.h"
#include "tests/kvm/support.h"
#include "tests/kvm/web_server.h"
#include "tests/support/fault_injection.h"
#include "thaw/live.h"

namespace thaw::test {
namespace {

using ::testing::_;
using ::testing::Gt;

SandboxOptions options_with(Network network) {
  auto options = test_options();
  options.network = std::move(network);
  options.upstream = Variables{};
  options.defaults.timeout = 5min;
  return options;
}

TEST(Egress, IsUsedByTheUsualClientsWithoutConfiguration) {
  const WebServer web;
  web.files.add("page", "hello\n");
  web.files.add("repo/info/refs", std::string(40, '1') + "\trefs/heads/main\n");
  web.files.add("repo/HEAD", "ref: refs/heads/main\n");
  const auto content = random_bytes(3 << 20, 1);
  web.files.add("large", content);
  Sandbox sandbox{options_with({.allow = {web.address()}})};

  const auto result = sandbox.run({.argv = {"curl", "-sS", web.url("page")}});
  EXPECT_EQ(result.out.data, "hello\n") << result.json();
  EXPECT_THAT(result.connections.value(), ElementsAre(FieldsAre("127.0.0.1", _, true, "127.0.0.1", "", Gt(0), Gt(6))));
  EXPECT_TRUE(output_in(sandbox, {.argv = {"curl", "-sS", "--noproxy", "", "--proxytunnel", web.url("large")}}) ==
              content);
  EXPECT_EQ(output_in(sandbox, {.argv = {"curl", "-sS", "--noproxy", "", web.url("page")}}), "hello\n");
  EXPECT_THAT(output_in(sandbox, {.argv = {"git", "ls-remote", web.url("repo")}}), HasSubstr("refs/heads/main"));
  EXPECT_EQ(output_in(sandbox, shell("/usr/lib/apt/apt-helper download-file " + web.url("page") + " a >&2; cat a")),
            "hello\n");
  EXPECT_EQ(
      output_in(sandbox, python("import urllib.request as r; print(r.urlopen('" + web.url("page") + "').read())")),
      "b'hello\\n'\n");
}

TEST(Egress, IsClosedByDefaultAndARefusalSaysWhy) {
  const SilentServer server;
  const auto url = "http://" + server.address();
  const auto closed = Sandbox{test_options()}.run({.argv = {"curl", "-sS", url}});
  EXPECT_THAT(closed.err.data, HasSubstr("Failed to connect"));
  EXPECT_FALSE(closed.connections);

  const auto ran =
      run_program(thaw_run({"--json", "--allow", SilentServer{}.address(), "--", "curl", "-s", "--noproxy", "", url}));
  const auto result = parse_result(ran.out);
  const auto why = concat("no rule allows it; add ", server.address(), " to `allow`");
  EXPECT_THAT(result.out.data, HasSubstr(why));
  EXPECT_THAT(result.connections.value(), ElementsAre(FieldsAre("127.0.0.1", server.port(), false, "", why, 0, 0)));
  EXPECT_FALSE(server.has_client());
}

// A line for each place: what it says after a greeting, or how that fails.
constexpr const char* kClient = R"(
import socket, sys
for place in sys.argv[1:]:
    host, port = place.rsplit(":", 1)
    try:
        with socket.create_connection((host.strip("[]"), int(port))) as link:
            link.sendall(b"hello\n")
            print(link.makefile().read())
    except OSError as error:
        print(type(error).__name__)
)";

Command client_of(const Argv& places) { return {.argv = places, .code = Code{kClient}}; }

void answer_client(const UniqueFd& client, std::string_view text) {
  EXPECT_EQ(receive(client.get(), "\n"), "hello\n");
  send_all(client.get(), text);
}

// The test stands where the host's own proxy would, so no address is ever connected to.
TEST(Egress, AnyClientReachesWhatARuleAllowsAndNothingElse) {
  with_only_loopback([] {
    const SilentServer upstream;
    const Argv allowed{"db.example.org:5432", "203.0.113.7:22", "[2001:db8::7]:6379"};
    auto options = options_with({.allow = allowed});
    options.upstream = Variables{{"all_proxy", upstream.address()}};
    Sandbox sandbox{options};
    const auto expect_to_reach = [&](Sandbox& one, const Command& command, const Argv& places) {
      auto process = one.start(command);
      for (const auto& place : places) {
        const auto link = upstream.accept();
        EXPECT_THAT(receive(link.get(), "\r\n\r\n"), StartsWith(concat("CONNECT ", place, ' ')));
        send_all(link.get(), "HTTP/1.1 200 OK\r\n\r\n");
        answer_client(link, place);
      }
      const auto result = process.collect();
      EXPECT_EQ(result.out.data, joined(places, "\n") + '\n') << result.json();
      EXPECT_THAT(result.connections.value(), ::testing::SizeIs(places.size()));
    };
    expect_to_reach(sandbox, client_of(allowed), allowed);

    const auto refused = sandbox.run(client_of({"db.example.org:22", "203.0.113.8:22", "secret.example.org:5432"}));
    EXPECT_THAT(refused.out.data, ::testing::MatchesRegex("((ConnectionReset|BrokenPipe)Error\n){2}gaierror\n"));
    EXPECT_THAT(refused.connections.value(), ElementsAre(FieldsAre("db.example.org", 22, false, "", _, 0, 0),
                                                         FieldsAre("203.0.113.8", 22, false, "", _, 0, 0),
                                                         FieldsAre("secret.example.org", 0, false, "", _, 0, 0)));
    EXPECT_FALSE(upstream.has_client());

    // A program may have looked the name up before the fork.
    const auto stand_in = split_at(output_in(sandbox, {.argv = {"getent", "ahostsv4", "db.example.org"}}), " ").at(0);
    auto copy = std::move(sandbox.fork().at(0));
    expect_to_reach(copy, client_of({stand_in + ":5432"}), {allowed.front()});
    copy.set_network({});
    EXPECT_EQ(output_in(copy, client_of({stand_in + ":5432", allowed.front()})), "ConnectionRefusedError\ngaierror\n");
  });
}

TEST(Egress, OnlyTheLoopbackPortsThatAreNamedLeadOut) {
  const SilentServer ruled, forwarded, other;
  Sandbox sandbox{options_with(
      {.allow = {ruled.address()}, .byte_limit = 1000, .forward = {{5432, "localhost", forwarded.port()}}})};
  auto process = sandbox.start(client_of(
      {ruled.address(), "localhost:5432", forwarded.address(), other.address(), "[::1]:5432", "127.0.0.1:5432"}));
  answer_client(ruled.accept(), "ruled");
  answer_client(forwarded.accept(), "forwarded");
  {
    const auto client = forwarded.accept();
    const linger at_once{.l_onoff = 1, .l_linger = 0};
    ::setsockopt(client.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    answer_client(client, "cut by its server");
  }
  answer_client(forwarded.accept(), std::string(2000, 'x'));
  EXPECT_EQ(process.collect().out.data,
            "ruled\nforwarded\nConnectionRefusedError\nConnectionRefusedError\n"
            "ConnectionResetError\nConnectionResetError\n");
  EXPECT_FALSE(other.has_client());
}

TEST(Egress, WhatACommandSendsAsItExitsArrives) {
  const SilentServer server;
  auto received = std::async(std::launch::async, [&] { return read_to_end(server.accept().get(), 8 << 20).size(); });
  const auto result = Sandbox{options_with({.allow = {server.address()}})}.run(
      shell(concat("exec head -c 2M /dev/zero >/dev/tcp/127.0.0.1/", server.port())));
  EXPECT_THAT(result.connections.value(), ElementsAre(FieldsAre(_, _, true, _, "", 2 << 20, 0)));
  EXPECT_EQ(received.get(), 2 << 20);
}

// It serves its folder, and echoes the text frames of a WebSocket.
constexpr const char* kServer = R"(
import base64, hashlib, http.server, os, threading
class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if "Sec-WebSocket-Key" not in self.headers:
            return super().do_GET()
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: " + base64.b64encode(hashlib.sha1(key.encode()).digest()) + b"\r\n\r\n")
        while head := self.rfile.read(6):
            text = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([0x81, len(text)]) + text)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
on_every_address = http.server.HTTPServer(("", 8002), Handler)
if os.fork() == 0:
    os.closerange(0, 3)
    Handler.log_message = lambda *_: None
    threading.Thread(target=on_every_address.serve_forever).start()
    server.serve_forever()
)";

std::string page_at(std::uint16_t port) {
  const auto socket = connect_to_loopback(port);
  send_all(socket.get(), "GET /page HTTP/1.0\r\n\r\n");
  return receive(socket.get());
}

void expect_a_web_socket(std::uint16_t port) {
  const auto socket = connect_to_loopback(port);
  send_all(socket.get(),
           "GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
           "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n");
  EXPECT_THAT(receive(socket.get(), "\r\n\r\n"), HasSubstr("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="));
  for (int round = 0; round < 2; ++round) {
    send_all(socket.get(), "\x81\x82    HI");
    EXPECT_EQ(receive(socket.get(), "hi"), "\x81\x02hi");
  }
}

TEST(Ports, ReachAServerAndSurviveAPauseWithTheRules) {
  const WebServer web;
  web.files.add("page", "outside");
  const auto options = options_with({.allow = {web.address()}, .publish = {{.guest_port = 8000}}});
  const LiveSandboxes live{options.locations};
  const auto id = live.create(options);
  const auto port = live.list().at(0).ports.at(0).host_port;
  {
    auto sandbox = live.attach(id);
    EXPECT_EQ(page_at(port), "");
    sandbox.write_file("page", "inside");
    output_in(sandbox, python(kServer));
    EXPECT_THAT(page_at(port), EndsWith("inside"));
    expect_a_web_socket(port);
    EXPECT_THAT(error_of([&] { sandbox.connect(8001); }), HasSubstr("Connection refused"));
  }
  live.pause(id);
  EXPECT_FALSE(connect_to_loopback(port));
  live.resume(id);
  EXPECT_THAT(page_at(port), EndsWith("inside"));

  auto sandbox = live.attach(id);
  const Command fetch{.argv = {"curl", "-sS", web.url("page")}};
  EXPECT_EQ(output_in(sandbox, fetch), "outside");
  auto copy = std::move(sandbox.fork().at(0));
  EXPECT_THAT(page_at(copy.network().publish.at(0).host_port), EndsWith("inside"));
  EXPECT_EQ(output_in(copy, fetch), "outside");
  EXPECT_EQ(output_in(copy, shell("curl -sS $(hostname):8002/page 198.18.0.2:8002/page 127.0.0.2:8002/page")),
            "insideinsideinside");
  sandbox.set_network({});
  EXPECT_NE(sandbox.run(fetch).shell_code(), 0);
  live.remove(id);
}

}  // namespace
}  // namespace thaw::test
