#include <fcntl.h>
#include <semaphore.h>

#include <cstdio>
#include <thread>

#include "base/error.h"
#include "base/io.h"
#include "base/jail/confine.h"
#include "base/unique_fd.h"
#include "sandbox/network/proxy/egress.h"
#include "sandbox/network/proxy/relay.h"
#include "sandbox/network/tunnel.h"

// A process of its own, so that an embedder neither parses a guest's HTTP nor waits for a name server.
// Each connection has a thread. None is ever joined, so the program leaves by `_exit`.
namespace thaw {
extern const std::span<const sock_filter> kProxyFilter;
}

namespace thaw::net {
namespace {

// It can then read only the resolver's settings and modules. Those are taken by their folders, since a host replaces
// its files when its network changes. The first may be a link to anywhere.
void confine() {
  std::vector<UniqueFd> places;
  std::vector<int> readable;
  for (const char* path : {"/etc/resolv.conf", "/etc", "/run/systemd/resolve", "/run/NetworkManager", "/run/resolvconf",
                           "/usr/lib", "/usr/lib64", "/lib", "/lib64", "/nix/store"}) {
    if (places.emplace_back(::open(path, O_PATH | O_CLOEXEC))) readable.push_back(places.back().get());
  }
  jail::become_unprivileged();
  jail::limit_files_to(readable);
  jail::install_filter(kProxyFilter);
}

constexpr int kFailed = 125;
constexpr std::chrono::milliseconds kRest{100};
constexpr std::uint32_t kBeingRefused = 16;  // Connections beyond the limit, while they are told so.

// The semaphore of GCC 12's library can miss a release.
class Slots {
 public:
  explicit Slots(std::size_t count) { ::sem_init(&semaphore_, 0, static_cast<unsigned>(count)); }
  void acquire() {
    retry_interrupted([this] { return ::sem_wait(&semaphore_); });
  }
  void release() { ::sem_post(&semaphore_); }

 private:
  sem_t semaphore_{};
};

// `next` waits for a connection. The guest may have ended, or the host run short, so a failure is no end.
[[noreturn]] void serve_each(Slots& slots, const std::function<UniqueFd()>& next,
                             const std::function<void(int)>& serve) {
  while (true) {
    slots.acquire();
    try {
      std::thread{[&slots, &serve, socket = next()] {
        try {
          serve(socket.get());
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): closing it is all the answer there is.
        }
        slots.release();
      }}.detach();
    } catch (const std::exception&) {
      slots.release();
      std::this_thread::sleep_for(kRest);
    }
  }
}

class Proxy {
 public:
  Proxy(ProxyConfig config, int dials)
      : config_{std::move(config)},
        join_{[dials](int socket) { rpc::send(dials, Dial{}, std::array{socket}); }},
        log_{config_.network},
        egress_{config_, log_},
        outgoing_{config_.network.connection_limit + kBeingRefused} {}

  [[noreturn]] void run(int queries, std::span<const int> listeners) {
    if (config_.network.has_proxy()) std::thread{[this] { lead_out(); }}.detach();
    for (std::size_t i = 0; i < listeners.size(); ++i) {
      std::thread{[this, listener = listeners[i], i] {
        lead_in(listener, config_.network.publish.at(i).guest_port);
      }}.detach();
    }
    while (const auto query = rpc::receive(queries, rpc::Size::kDatagram)) {
      rpc::send(queries, log_.traffic_since(query->as<AskTraffic>().since));
    }
    ::_exit(0);
  }

 private:
  [[noreturn]] void lead_out() {
    serve_each(outgoing_, [this] { return open_tunnel(join_, 0); }, [this](int guest) { egress_.serve(guest); });
  }

  [[noreturn]] void lead_in(int listener, std::uint16_t port) {
    const auto accept = [listener] {
      becomes_readable(listener, Clock::time_point::max());
      return UniqueFd{check(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept")};
    };
    serve_each(incoming_, accept, [this, port](int client) {
      relay(open_tunnel(join_, port).get(), client, {}, {}, [this](std::size_t /*sent*/, std::size_t /*received*/) {
        log_.note_incoming();
        return true;
      });
    });
  }

  ProxyConfig config_;
  JoinToInit join_;
  ConnectionLog log_;
  Egress egress_;
  Slots outgoing_, incoming_{kMaxIncoming};
};

}  // namespace
}  // namespace thaw::net

int main(int argc, char** argv) {
  using namespace thaw;
  try {
    std::vector<int> fds;
    for (int i = 1; i < argc; ++i) {
      if (const auto number = parse_number(argv[i])) fds.push_back(static_cast<int>(*number));
    }
    if (fds.size() < 3)
      throw RequestError{"a sandbox with a network starts this program, and it cannot be run by hand"};
    raise_descriptor_limit();
    grow_descriptor_table(1023);
    auto config = decode<net::ProxyConfig>(read_whole(fds[0], net::kMaxEncoded));
    net::confine();
    static net::Proxy proxy{std::move(config), fds[1]};
    proxy.run(fds[2], std::span{fds}.subspan(3));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "thaw-proxy: %s\n", error.what());
  }
  ::_exit(net::kFailed);
}
