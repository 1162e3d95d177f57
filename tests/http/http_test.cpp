#include <random>
#include <thread>

#include "base/io.h"
#include "base/socket.h"
#include "base/units.h"
#include "http/bodies.h"
#include "http/listener.h"
#include "tests/support/files.h"
#include "tests/support/loopback.h"
#include "tests/support/matchers.h"

// The server's HTTP, which needs no guest.
namespace thaw::test {
namespace {

using namespace std::string_literals;
using namespace http;

// Echoes a body. At /wait it waits for its stop or the client's hanging up, and at /flood it writes without end.
class Echo final : public Responder {
 public:
  explicit Echo(const ListenerLimits& limits = {}) : listener{"127.0.0.1:0", limits} {}
  ~Echo() override {
    listener.stop();
    listener.stop();
  }

  void respond(Exchange& exchange) override {
    ++begun;
    try {
      exchange.stop_with(closed_);
      if (exchange.head().path() == "/wait") exchange.await(released.fd());
      if (exchange.head().path() == "/flood") {
        for (exchange.begin("text/plain"); exchange.write(std::string(kMiB, 'x'));) {
        }
      } else {
        exchange.reply(200, "text/plain", exchange.read_all(100));
      }
    } catch (const http::Error& error) {
      exchange.reply(error.status(), "text/plain", error.what());
    }
    ++ended;
  }
  std::string refuse(const http::Error& error) override { return error.what(); }
  bool is_awaited(const Head& head) const override { return head.path() == "/answer"; }
  void tick() override {}
  void close() override { closed_->raise(); }

  UniqueFd send(std::string_view text) const {
    auto socket = connect_to_loopback(listener.port());
    if (!socket) throw std::logic_error{"nothing listens"};
    send_all(socket.get(), text);
    return socket;
  }
  std::string ask(std::string_view text) const { return read_to_end(send(text).get(), kMiB); }

  Listener listener;
  Event released;
  std::atomic<int> begun = 0, ended = 0;

 private:
  std::shared_ptr<Event> closed_ = std::make_shared<Event>();
  std::jthread thread_{[this] { listener.run(*this); }};
};

constexpr std::string_view kLastRequest = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";
constexpr std::string_view kWait = "GET /wait HTTP/1.1\r\nConnection: close\r\n\r\n";

TEST(ServeHttp, PipelinedAndChunkedRequestsAreAnsweredInTurn) {
  const Echo echo;
  const auto answers =
      echo.ask(concat("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nfirst",
                      "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nsec\r\n3;x=y\r\nond\r\n",
                      "0\r\nTrailer: 1\r\n\r\n", kLastRequest));
  EXPECT_THAT(answers, ::testing::ContainsRegex("\r\n\r\nfirstHTTP/1.1 200.*\r\n\r\nsecondHTTP/1.1 200"));
}

TEST(ServeHttp, AnEmptyChunkedBodyMayArriveByteByByte) {
  http::Parser parser;
  std::string input = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  ASSERT_TRUE(parser.read_head(input));
  for (const char next : http::kLastChunk) {
    EXPECT_FALSE(parser.is_done());
    EXPECT_EQ(parser.read_body(input += next), "");
  }
  EXPECT_TRUE(parser.is_done());
}

TEST(ServeHttp, ABodyIsAskedForOnlyIfItIsWanted) {
  const Echo echo;
  const auto head = "POST / HTTP/1.1\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: "s;
  EXPECT_THAT(echo.ask(head + "101\r\n\r\n"), StartsWith("HTTP/1.1 413"));
  const auto client = echo.send(head + "2\r\n\r\n");
  ASSERT_TRUE(becomes_readable(client.get(), Clock::now() + 1min));
  send_all(client.get(), "ok");
  EXPECT_THAT(read_to_end(client.get(), kMiB), AllOf(StartsWith("HTTP/1.1 100"), EndsWith("\r\n\r\nok")));
}

TEST(ServeHttp, ABadRequestIsRefusedAndEndsItsConnection) {
  const Echo echo;
  const auto chunked = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"s;
  std::string many_headers;
  while (many_headers.size() < kMaxHead) many_headers += "A: b\r\n";
  const std::vector<std::pair<std::string, int>> cases{
      {"\x16\x03\x01\x02\x01", 400},
      {"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", 501},
      {"GET /" + std::string(kMaxHead, 'a'), 431},
      {"GET / HTTP/1.1\r\n" + many_headers, 431},
      {chunked + "zz\r\n", 400},
      {chunked + "1;" + std::string(2 * kMaxHead, 'a'), 431},
      {chunked + "fff\r\n" + std::string(200, 'a'), 413},
  };
  for (const auto& [request, status] : cases) {
    const auto answer = echo.ask(concat(request, kLastRequest));
    EXPECT_THAT(answer, StartsWith(concat("HTTP/1.1 ", status))) << request.substr(0, 80);
    EXPECT_THAT(answer, Not(HasSubstr("200 OK")));
  }
}

TEST(ServeHttp, ASlowClientIsDroppedWhereverItStalls) {
  const Echo echo{{.stall_timeout = 100ms, .idle = 100ms}};
  EXPECT_EQ(echo.ask(""), "");
  EXPECT_THAT(echo.ask("GET / HTTP/1.1\r\nHo"), StartsWith("HTTP/1.1 408"));
  EXPECT_THAT(echo.ask("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nfi"), StartsWith("HTTP/1.1 408"));
  EXPECT_THAT(echo.ask("GET / HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 200"));
  const auto deaf = echo.send("GET /flood HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(eventually([&] { return echo.ended == 3; }));
}

TEST(ServeHttp, PastALimitTheRefusalComesAtOnce) {
  const Echo echo{{.connections = 3, .requests = 1}};
  auto waiting = echo.send(kWait);
  ASSERT_TRUE(eventually([&] { return echo.begun == 1; }));
  const auto refused = echo.send(kLastRequest), idle = echo.send("");
  EXPECT_THAT(read_to_end(refused.get(), kMiB), HasSubstr("1 requests under way"));
  EXPECT_THAT(echo.ask(""), HasSubstr("3 connections"));
  waiting.reset();
  EXPECT_TRUE(eventually([&] { return echo.ended == 1; }));
}

TEST(ServeHttp, LargeBodiesShareOneBound) {
  BodyRoom room{3 * kMiB};
  Wire wire;
  Exchange small{wire, 1s, room}, second{wire, 1s, room};
  {
    Exchange first{wire, 1s, room};
    first.hold(3 * kMiB);
    EXPECT_THAT(error_of([&] { second.hold(kMiB); }), HasSubstr("as many large bodies"));
    EXPECT_NO_THROW(small.hold(kKiB));
  }
  EXPECT_NO_THROW(second.hold(3 * kMiB));
}

TEST(ServeHttp, AStopLetsRequestsFinishWithinTheGrace) {
  for (const auto grace : {100ms, 100'000ms}) {
    Echo echo{{.grace = grace}};
    const auto idle = echo.send(""), waiting = echo.send(kWait);
    ASSERT_TRUE(eventually([&] { return echo.begun == 1; }));
    echo.listener.stop();
    if (grace > 1s) {
      EXPECT_FALSE(becomes_readable(waiting.get(), Clock::now() + 300ms));
      EXPECT_THAT(echo.ask("GET /other HTTP/1.0\r\n\r\n"), StartsWith("HTTP/1.1 503"));
      EXPECT_THAT(echo.ask("GET /answer HTTP/1.0\r\n\r\n"), StartsWith("HTTP/1.1 200"));
      echo.released.raise();
    }
    EXPECT_THAT(read_to_end(waiting.get(), kMiB), StartsWith("HTTP/1.1 200"));
    EXPECT_EQ(read_to_end(idle.get(), kMiB), "");
  }
}

Source in_pieces(std::string text, std::uint32_t seed) {
  return [text = std::move(text), random = std::mt19937{seed}]() mutable {
    auto piece = text.substr(0, 1 + random() % 40);
    text.erase(0, piece.size());
    return piece;
  };
}

std::string drain(const Source& source) {
  std::string all;
  for (auto piece = source(); !piece.empty(); piece = source()) all += piece;
  return all;
}

Pairs files_in(std::string body, std::uint32_t seed) {
  Multipart parts{"multipart/form-data; charset=utf-8; Boundary=\"edge\"", in_pieces(std::move(body), seed)};
  Pairs files;
  while (const auto part = parts.next()) files.emplace_back(part->file_name, drain([&] { return parts.read_some(); }));
  return files;
}

TEST(ServeBodies, PartsArriveWholeHoweverTheyAreCut) {
  for (std::uint32_t seed = 0; seed < 100; ++seed) {
    const auto data = concat("\r\n--edg-", random_bytes(seed, seed), "--edge\r\n\r");
    const auto part = "--edge\r\nContent-Disposition: form-data; name=\"file\"; filename="s;
    const auto body = concat(seed % 2 == 0 ? "" : "preamble\r\n", part, R"("a; name=\\b%22%41")",
                             "\r\nContent-Type: x\r\n\r\n", data, "\r\n", part, "empty\r\n\r\n\r\n--edge--");
    EXPECT_EQ(files_in(body, seed), (Pairs{{R"(a; name=\b"%41)", data}, {"empty", ""}}));
    EXPECT_THAT(error_of([&] { files_in(body.substr(0, body.size() - 1 - seed), seed); }), HasSubstr("cut short"));
  }
}

TEST(ServeBodies, GzipIsReadWholeOrRefused) {
  const auto data = random_bytes(1000, 1) + std::string(300'000, 'a');
  const auto packed = run_program({"gzip"}, data).out;
  EXPECT_EQ(drain(gunzipped(in_pieces(packed + packed, 1))), data + data);
  for (const auto& bad : {packed.substr(0, packed.size() - 1), packed + "junk", data, ""s}) {
    EXPECT_THAT(error_of([&] { drain(gunzipped(in_pieces(bad, 2))); }), HasSubstr("gzip"));
  }
}

}  // namespace
}  // namespace thaw::test
