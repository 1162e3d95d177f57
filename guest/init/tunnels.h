#pragma once

#include <list>

#include "base/flow.h"
#include "base/unique_fd.h"
#include "guest/init/names.h"
#include "guest/init/operation.h"
#include "guest/init/router.h"
#include "guest/protocol/tunnel.h"

namespace thaw::init {

// Joins connections from the host to the guest's TCP connections. See guest/protocol/tunnel.h.
//
//   coming in:  connecting --> open
//   going out:  awaiting a client --> asking the host --> open --> resetting
//
// A client of the proxy's port asks for itself, and a question to the name server ends with the host's answer.
// Any phase can end in `cut`, which resets the connection, so that nobody takes a part for the whole.
class Tunnels {
 public:
  void listen(const exec::Listen& request);
  // Takes over a connection, with the frames that it has yet to send.
  void add(UniqueFd host, std::string_view unsent, std::uint32_t operation, std::uint16_t port);
  // In a clone, whose host has none of them.
  void cut_all();

  bool holds_unsent_data(Clock::time_point opened_since) const;
  void watch(Poller& poller);

 private:
  struct Listener {
    enum class Kind { kProxy, kForward, kRouter, kNameServer };

    UniqueFd socket;
    Kind kind;
    std::string target;  // Of a forward.
  };

  struct Tunnel {
    enum class Phase { kAwaitingClient, kConnecting, kConnectingOverIpv6, kAsking, kOpen, kResetting, kCut };

    UniqueFd host, local;
    std::string unsent;
    std::uint32_t operation = 0;
    std::uint16_t port = 0;
    Phase phase = Phase::kAwaitingClient;
    Flow to_host, to_local;
    std::string answer;  // The host's, as far as it has come. It stays empty if we have not asked.
    std::optional<Question> question;
    net::SocketAddress asker;
    Clock::time_point accepted = Clock::time_point::min();
  };

  static void connect(Tunnel& tunnel, Tunnel::Phase phase);
  static void on_connected(Tunnel& tunnel, int error, const std::string& request = "");
  static void pass_to_guest(Tunnel& tunnel);
  static void watch_open(Poller& poller, Tunnel& tunnel);
  void watch(Poller& poller, Tunnel& tunnel);
  void accept(Tunnel& tunnel, const Listener& listener);
  void take_question(Tunnel& tunnel, int socket);
  void answer_question(const Tunnel& tunnel, const std::string& answer) const;
  void read_answer(Tunnel& tunnel);

  std::optional<Router> router_;
  std::vector<Listener> listeners_;
  StandIns stand_ins_;
  std::list<Tunnel> tunnels_;
};

class Drainer final : public Operation {
 public:
  Drainer(const exec::Drain& request, Replies replies, const Tunnels& tunnels)
      : Operation{replies}, tunnels_{tunnels}, since_{Clock::now() - std::chrono::milliseconds{request.within_ms}} {}

  void watch(Poller& poller) override {
    if (Clock::now() >= deadline_ || !tunnels_.holds_unsent_data(since_)) return finish(exec::Done{});
    poller.at(deadline_, [] {});
  }

 private:
  const Tunnels& tunnels_;
  Clock::time_point since_, deadline_ = Clock::now() + exec::kDrainTimeout;
};

}  // namespace thaw::init
