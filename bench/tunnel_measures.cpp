#include <sys/socket.h>

#include "base/address.h"
#include "base/io.h"
#include "base/units.h"
#include "bench/measures.h"

namespace thaw::bench {
namespace {

constexpr std::chrono::minutes kTunnelTimeout{10};
constexpr std::size_t kBlock = 64 * kKiB;

// A server on the host's loopback, and a sandbox whose commands reach it as they would any host: by its name, through
// the guest's name server and router, and the proxy. They find the place for Bash to open in `$server`.
class Link {
 public:
  explicit Link(const SandboxOptions& options) : sandbox_{with_network(options)} {
    // Past /etc/hosts, where the name is the guest's own.
    const auto found = sandbox_.run({.argv = {"getent", "--service=dns", "ahostsv4", "localhost"}});
    if (found.shell_code() != 0) throw std::runtime_error{"the guest's name server gave no address"};
    server_ = concat("/dev/tcp/", split_at(found.out.data, " ").at(0), '/', port_);
  }

  Process start(const std::string& script) {
    return sandbox_.start({.argv = {"bash", "-ec", script}, .env = {{"server", server_}}, .timeout = kTunnelTimeout});
  }

  UniqueFd accept() const {
    if (!becomes_readable(listener_.get(), Clock::now() + kTunnelTimeout)) throw std::runtime_error{"no tunnel came"};
    return UniqueFd{check(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept")};
  }

 private:
  std::uint16_t listen() const {
    net::SocketAddress address{net::Address::parse("127.0.0.1").value_or(net::Address{}), 0};
    check(::bind(listener_.get(), address.get(), address.size), "bind");
    check(::listen(listener_.get(), SOMAXCONN), "listen");
    check(::getsockname(listener_.get(), address.get(), &address.size), "getsockname");
    return address.port();
  }

  SandboxOptions with_network(SandboxOptions options) const {
    options.network = Network{.allow = {concat("localhost:", port_)}};
    return options;
  }

  UniqueFd listener_{check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")};
  std::uint16_t port_ = listen();
  Sandbox sandbox_;
  std::string server_;
};

// Times the second of two rounds, as for a command's streams.
Sample time_stream(const Trial& trial, const std::string& script, const std::function<void(int)>& serve) {
  Link link{trial.options};
  const auto work = [&] {
    auto process = link.start(script);
    serve(link.accept().get());
    require_success(process.wait());
  };
  work();
  trial.watch.start();
  work();
  auto sample = trial.watch.stop();
  sample.figures.emplace_back("mib_per_s", static_cast<double>(kStreamBytes) / kMiB / sample.ms * 1000);
  return sample;
}

}  // namespace

Sample tunnel_from_guest(const Trial& trial) {
  const auto script = concat("exec dd if=/dev/zero bs=64K status=none count=", kStreamBytes / kBlock, " >$server");
  return time_stream(trial, script, [](int socket) {
    std::array<char, kBlock> buffer{};
    std::uint64_t size = 0;
    while (const auto count = check(::read(socket, buffer.data(), buffer.size()), "read"))
      size += static_cast<std::uint64_t>(count);
    if (size != kStreamBytes) throw std::runtime_error{concat("a tunnel brought ", size, " bytes")};
  });
}

Sample tunnel_to_guest(const Trial& trial) {
  const std::string data(kStreamBytes, 'x');
  return time_stream(trial, "exec dd of=/dev/null bs=64K status=none <$server",
                     [&](int socket) { write_all(socket, data); });
}

// Each then has to answer, with all the others still open.
Sample open_tunnels(const Trial& trial, unsigned count) {
  raise_descriptor_limit();
  Link link{trial.options};
  trial.watch.start();
  auto process = link.start(concat("for ((i = 0; i < ", count, "; ++i)); do exec {fd}<>$server; all+=($fd); done;",
                                   "for fd in ${all[@]}; do read -r -u $fd word; [[ $word == open ]]; done"));
  std::vector<UniqueFd> connections(count);
  for (auto& connection : connections) connection = link.accept();
  for (const auto& connection : connections) write_all(connection.get(), "open\n");
  require_success(process.wait());
  return trial.watch.stop();
}

}  // namespace thaw::bench
