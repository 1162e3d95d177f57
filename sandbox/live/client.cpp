#include "sandbox/live/client.h"

#include <sys/socket.h>

#include "base/io.h"
#include "sandbox/store/image_settings.h"

namespace thaw::keeper {
namespace {

constexpr std::chrono::seconds kStopReasonTimeout{5};

Client::Answer receive(int socket) {
  auto datagram = receive_datagram(socket);
  if (!datagram) return {.message = "the sandbox's keeper has ended"};
  auto [type, message] = decode<Reply>(datagram->data);
  if (type == Reply::Type::kFailed) throw std::runtime_error{message};
  return {type, std::move(message), std::move(datagram->fds)};
}

monitor::Stopped stop_reason_in(const Client::Answer& answer) {
  return {.reason = answer.message,
          .console = answer.fds.empty() ? "" : read_whole(answer.fds.front().get(), SIZE_MAX)};
}

jail::Gaps gaps_in(const Client::Answer& answer) {
  if (!answer.message.empty()) return decode<jail::Gaps>(answer.message);
  jail::Gaps gaps;
  for (const auto layer : jail::kLayers) gaps.emplace(layer, "an earlier release started it; pause and resume it");
  return gaps;
}

class KeeperBackend final : public Backend {
 public:
  KeeperBackend(std::unique_ptr<Client> keeper, UniqueFd socket, Snapshot base, jail::Gaps gaps,
                const Locations& locations)
      : jail_gaps_{std::move(gaps)},
        keeper_{std::move(keeper)},
        socket_{std::move(socket)},
        init_{peer(), InitClient::Connection::kNew} {
    manifest_ = read_manifest(std::exchange(base.manifest, {}).get());
    manifest_.options.locations = locations;
    base_ = std::move(base);
    init_.use_environment(images::settings_of(manifest_.options.image, base_.image.get()).env);
    network_ = manifest_.options.network.value_or(Network{});
  }

  InitClient& init() override { return init_; }
  const std::vector<Phase>& phases() const override { return phases_; }
  const jail::Gaps& jail_gaps() const override { return jail_gaps_; }

  void capture(const Snapshot& blank) override {
    require(Request::Type::kCapture, std::array{blank.state.get(), blank.changes.get(), blank.memory.get()},
            "cannot take a snapshot");
  }

  void join_to_init(int socket) override {
    require(Request::Type::kConnect, std::array{socket}, "cannot reach the sandbox");
  }

  // As it was when we attached, or last set it.
  Network network() override {
    const std::lock_guard held{network_mutex_};
    return network_;
  }

  void set_network(const Network& network) override {
    check_network(network);
    const std::lock_guard held{network_mutex_};
    const auto files =
        require(Request::Type::kSetNetwork, std::array{memory_file(encode(network)).get()}, "cannot set the network");
    network_ = read_manifest(files.at(0).get()).options.network.value_or(Network{});
  }

  net::Traffic traffic_since(Clock::time_point time) override {
    const auto answer = keeper_->ask(Request::Type::kTraffic, std::array{memory_file(encode(time)).get()});
    if (answer.type != Reply::Type::kYes) return {.truncated = true};
    return decode<net::Traffic>(read_whole(answer.fds.at(0).get(), net::kMaxEncoded));
  }

 private:
  std::vector<UniqueFd> require(Request::Type type, std::span<const int> fds, std::string_view failure) {
    auto answer = keeper_->ask(type, fds);
    if (answer.type != Reply::Type::kYes) throw std::runtime_error{concat(failure, ": ", answer.message)};
    return std::move(answer.fds);
  }

  Session::Peer peer() {
    const auto agrees = [this](Request::Type type) {
      try {
        return keeper_->ask(type).type == Reply::Type::kYes;
      } catch (const std::runtime_error&) {
        return false;
      }
    };
    return {.socket = socket_.get(),
            .kill = [agrees] { agrees(Request::Type::kKill); },
            .stop_reason = [this] { return keeper_->stop_reason(); },
            .was_held = [agrees] { return agrees(Request::Type::kWasHeld); }};
  }

  jail::Gaps jail_gaps_;
  std::unique_ptr<Client> keeper_;
  UniqueFd socket_;
  InitClient init_;
  std::vector<Phase> phases_;
  std::mutex network_mutex_;
  Network network_;
};

}  // namespace

// A keeper has no environment.
bool launch(const Installation& installation, Start start, std::span<const int> fds) {
  if (!start.options.upstream) start.options.upstream = net::own_upstream();
  SocketPair pair{SOCK_SEQPACKET};
  send_datagram(pair.ours.get(), encode(start), fds);
  const ChildProcess parent{installation.keeper(), {{"", pair.theirs.get()}}};
  pair.theirs.reset();
  while (true) {
    const auto answer = receive(pair.ours.get());
    if (answer.type == Reply::Type::kEnded) throw std::runtime_error{answer.message};
    if (answer.type != Reply::Type::kProgress) return answer.type == Reply::Type::kYes;
    if (start.options.progress) start.options.progress(answer.message);
  }
}

Client::Client(const Installation& installation, const std::string& id)
    : socket_{connect_abstract(socket_name(installation.home(), id))} {
  if (socket_ && !peer_is_this_user(socket_.get())) throw BadInput{"another user holds the socket of the sandbox ", id};
  if (!socket_) stop_reason_ = {.reason = kNotRunning};
}

// A keeper that has gone may have left its stop_reason.
Client::Answer Client::ask(Request::Type type, std::span<const int> fds) {
  const std::lock_guard held{mutex_};
  if (stop_reason_) return {.message = stop_reason_->reason};
  send_datagram(socket_.get(), encode(Request{.type = type}), fds);
  auto answer = receive(socket_.get());
  if (answer.type == Reply::Type::kEnded || type == Request::Type::kKill) stop_reason_ = stop_reason_in(answer);
  return answer;
}

monitor::Stopped Client::stop_reason() {
  const std::lock_guard held{mutex_};
  if (!stop_reason_ && becomes_readable(socket_.get(), Clock::now() + kStopReasonTimeout)) {
    stop_reason_ = stop_reason_in(receive(socket_.get()));
  }
  return stop_reason_.value_or(monitor::Stopped{.reason = "the guest closed the connection"});
}

std::unique_ptr<Backend> attach(const Installation& installation, const std::string& id) {
  auto keeper = std::make_unique<Client>(installation, id);
  SocketPair pair{SOCK_STREAM};
  auto answer = keeper->ask(Request::Type::kAttach, std::array{pair.theirs.get()});
  if (answer.type != Reply::Type::kYes) return nullptr;
  using L = Snapshot;
  auto base = snapshot_of(std::move(answer.fds), {&L::manifest, &L::image, &L::memory, &L::working_set});
  return std::make_unique<KeeperBackend>(std::move(keeper), std::move(pair.ours), std::move(base), gaps_in(answer),
                                         installation.locations());
}

}  // namespace thaw::keeper
