#include "base/socket.h"
#include "tests/kvm/support.h"
#include "tests/kvm/web_server.h"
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
  EXPECT_TRUE(output_in(sandbox, {.argv = {"curl", "-sS", "--proxytunnel", web.url("large")}}) == content);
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

  const auto ran = run_program(thaw_run({"--json", "--allow", SilentServer{}.address(), "--", "curl", "-s", url}));
  const auto result = parse_result(ran.out);
  const auto why = concat("no rule allows it; add ", server.address(), " to `allow`");
  EXPECT_THAT(result.out.data, HasSubstr(why));
  EXPECT_THAT(result.connections.value(), ElementsAre(FieldsAre("127.0.0.1", server.port(), false, "", why, 0, 0)));
  EXPECT_FALSE(server.has_client());
}

// It serves its folder, and echoes the text frames of a WebSocket.
constexpr const char* kServer = R"(
import base64, hashlib, http.server, os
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
if os.fork() == 0:
    os.closerange(0, 3)
    Handler.log_message = lambda *_: None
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
  sandbox.set_network({});
  EXPECT_NE(sandbox.run(fetch).shell_code(), 0);
  live.remove(id);
}

}  // namespace
}  // namespace thaw::test
