#include <netinet/in.h>
#include <netinet/tcp.h>

#include <csignal>
#include <thread>

#include "base/child_process.h"
#include "base/io.h"
#include "base/json.h"
#include "base/random_name.h"
#include "base/units.h"
#include "bench/measures.h"
#include "http/exchange.h"

namespace thaw::bench {
namespace {

using namespace std::chrono_literals;
using http::Pairs;

constexpr auto kTimeToRefill = 200ms;  // For a teardown to end, and the pool to fill.

UniqueFd tcp_socket() { return UniqueFd{check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")}; }

sockaddr_in free_address() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const auto probe = tcp_socket();
  check(::bind(probe.get(), reinterpret_cast<const sockaddr*>(&address), size), "bind");
  check(::getsockname(probe.get(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return address;
}

// `thaw serve`, and one connection to it.
class Server {
 public:
  Server(const SandboxOptions& options, unsigned pool_size)
      : process_{"/usr/bin/env", arguments(options, pool_size), {.own_session = false}} {
    while (!socket_) {
      if (becomes_readable(process_.ended_fd(), Clock::now() + 10ms)) {
        throw std::runtime_error{"thaw serve " + process_.describe_end()};
      }
      socket_ = tcp_socket();
      if (::connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address_), sizeof address_) < 0) socket_.reset();
    }
    const int yes = 1;
    check(::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes), "TCP_NODELAY");
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    ::kill(process_.pid(), SIGTERM);
    becomes_readable(process_.ended_fd(), Clock::now() + 1min);
  }

  // Returns the whole body.
  std::string ask(std::string_view request_line, Pairs headers, std::string_view body = {}) {
    headers.insert(headers.end(),
                   {{"Host", "localhost"}, {"X-API-KEY", key_}, {"Content-Length", concat(body.size())}});
    write_all(socket_.get(), concat(request_line, " HTTP/1.1\r\n", http::header_lines(headers), body));
    http::Wire wire{.socket = socket_.get(), .parser = http::Parser{http::Parser::Kind::kResponse}};
    std::string answer;
    while (!wire.parser.is_done()) {
      if (wire.receive() == http::Wire::Received::kEnd) throw std::runtime_error{"thaw serve closed the connection"};
      if (wire.parser.read_head(wire.input)) answer += wire.parser.read_body(wire.input);
    }
    if (wire.parser.head().status >= 300) throw std::runtime_error{"thaw serve refused: " + answer};
    return answer;
  }

 private:
  std::vector<Argument> arguments(const SandboxOptions& options, unsigned pool_size) const {
    return {{"THAW_HOME=" + options.locations.home},
            {"THAW_API_KEY=" + key_},
            {Installation{options.locations}.locations().prefix + "/bin/thaw-serve"},
            {concat("--listen=127.0.0.1:", ntohs(address_.sin_port))},
            {concat("--pool-size=", pool_size)},
            {concat("--cpus=", options.cpus)},
            {"--memory=" + format_size(options.memory_bytes)}};
  }

  const std::string key_ = random_name();
  const sockaddr_in address_ = free_address();
  ChildProcess process_;
  UniqueFd socket_;
};

void require(const std::string& answer, std::string_view success) {
  if (answer.find(success) == std::string::npos) throw std::runtime_error{"the command failed: " + printable(answer)};
}

Sample run_as_e2b(Server& server, Stopwatch& watch, const Command& command) {
  const auto began = watch.start();
  const auto sandbox = parse_json(server.ask("POST /v2/sandboxes", {}, R"({"templateID":"base"})"));
  const auto create_ms = to_ms(Clock::now() - began);
  const std::string id = sandbox.at("sandboxID");
  const std::vector arguments(command.argv.begin() + 1, command.argv.end());
  const auto message = dump({{"process", {{"cmd", command.argv.front()}, {"args", arguments}}}, {"stdin", false}});
  const auto size = htonl(static_cast<std::uint32_t>(message.size()));
  const Pairs headers{{"Content-Type", "application/connect+json"},
                      {"E2b-Sandbox-Id", id},
                      {"X-Access-Token", sandbox.at("envdAccessToken").get<std::string>()}};
  const auto body = concat('\0', std::string_view{reinterpret_cast<const char*>(&size), sizeof size}, message);
  require(server.ask("POST /process.Process/Start", headers, body), R"({"end":{"exitCode":0,)");
  auto sample = watch.stop();
  server.ask("DELETE /sandboxes/" + id, {});
  sample.phases = {{"create", create_ms}, {"command", sample.ms - create_ms}};
  return sample;
}

Sample run_natively(Server& server, Stopwatch& watch, const Command& command) {
  watch.start();
  require(server.ask("POST /v1/run", {}, dump({{"command", command.argv}})), R"("exit_code":0,)");
  return watch.stop();
}

}  // namespace

Sample run_through_server(const Trial& trial, const Command& command, Way way, unsigned pool_size) {
  Server server{trial.options, pool_size};
  const auto run = way == Way::kE2b ? run_as_e2b : run_natively;
  run(server, trial.watch, command);  // As this process has, the server has then run one before.
  std::this_thread::sleep_for(kTimeToRefill);
  const auto direct_ms = restore_and_run(trial, command).ms;
  std::this_thread::sleep_for(kTimeToRefill);
  auto sample = run(server, trial.watch, command);
  sample.figures.emplace_back("added_ms", sample.ms - direct_ms);
  return sample;
}

}  // namespace thaw::bench
