#include "sandbox/live/keeper.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/io.h"

namespace thaw::keeper {
namespace {

constexpr std::size_t kMaxMessage = 4096;

}  // namespace

void reply(int socket, Reply message, std::span<const int> fds) {
  message.message.resize(std::min(message.message.size(), kMaxMessage));
  send_datagram(socket, encode(message), fds);
}

Keeper::Keeper(const Start& start, std::vector<UniqueFd> files, UniqueFd listener)
    : id_{start.id},
      store_{start.options.locations},
      listener_{std::move(listener)},
      marker_{concat(running_folder(Installation{start.options.locations}), '/', id_)} {
  using L = Snapshot;
  const auto given = start.from == Start::From::kPause
                         ? store_.open(SnapshotKind::kPaused, id_)
                         : snapshot_of(std::move(files),
                                       {&L::manifest, &L::state, &L::changes, &L::memory, &L::image, &L::working_set});
  const auto wanted = read_manifest(given.manifest.get());
  if (start.from == Start::From::kOptions) {
    auto options = start.options;
    options.image = wanted.options.image;
    options.memory_bytes = wanted.options.memory_bytes;
    options.disk_bytes = wanted.options.disk_bytes;
    options.cpus = wanted.options.cpus;
    options.defaults = wanted.options.defaults;
    options.mounts = wanted.options.mounts;
    options.network = wanted.options.network;
    backend_ = std::make_unique<LocalBackend>(options);
  } else {
    backend_ = std::make_unique<LocalBackend>(start.options, given);
  }
  manifest_ = backend_->manifest();
  manifest_.created = wanted.created;
  manifest_.expiry = wanted.expiry;
  manifest_.lived = wanted.lived;
  write_file(marker_, "");
  started_ = last_used_ = Clock::now();
}

Manifest Keeper::current_manifest() const {
  auto manifest = manifest_;
  manifest.options.network = backend_->network();
  manifest.lived += std::chrono::floor<std::chrono::milliseconds>(Clock::now() - started_);
  return manifest;
}

Clock::time_point Keeper::expires() const {
  const auto end_of_life = started_ + manifest_.expiry.lifetime - manifest_.lived;
  const bool in_use = std::ranges::any_of(clients_, &Client::attached);
  return in_use ? end_of_life : std::min(end_of_life, last_used_ + manifest_.expiry.idle);
}

// Whoever has asked for the end hears of it last, when the name is free again.
void Keeper::run() {
  while (!stop_reason_) wait();
  backend_.reset();
  ::unlink(marker_.c_str());
  listener_.reset();
  const auto console = memory_file(mask(console_, manifest_.options.defaults.secrets));
  for (const auto& client : clients_) {
    reply(client.socket.get(), {client.asked_to_end ? Reply::Type::kYes : Reply::Type::kEnded, *stop_reason_},
          std::array{console.get()});
  }
}

void Keeper::wait() {
  auto& monitor = backend_->vm().monitor();
  std::vector<pollfd> waits{{listener_.get(), POLLIN, 0}, {monitor.ended_fd(), POLLIN, 0}};
  for (const auto& client : clients_) waits.push_back({client.socket.get(), POLLIN, 0});
  const auto timeout = to_timespec(std::max(expires() - Clock::now(), Clock::duration{}).count());
  ::ppoll(waits.data(), waits.size(), &timeout, nullptr);

  if (waits[1].revents != 0) {
    const auto stopped = monitor.stop_reason();
    console_ = stopped.console;
    stop_reason_ = mask(describe_failure({.failure = stopped.reason, .console = stopped.console}),
                        manifest_.options.defaults.secrets);
    return;
  }
  if (expires() <= Clock::now()) last_used_ = std::max(last_used_, backend_->traffic_since(Clock::now()).last_incoming);
  if (expires() <= Clock::now()) {
    remove("the sandbox has expired");
    return;
  }
  auto ready = waits.begin() + 2;
  for (auto& client : clients_) {
    if (ready++->revents != 0 && !stop_reason_) serve(client);
  }
  clients_.remove_if([](const Client& client) { return !client.socket; });
  if (waits[0].revents == 0) return;
  UniqueFd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)};
  if (socket && peer_is_this_user(socket.get())) clients_.push_back({std::move(socket)});
}

void Keeper::serve(Client& client) {
  try {
    auto datagram = receive_datagram(client.socket.get());
    if (!datagram) {
      if (client.attached) last_used_ = Clock::now();
      client.socket.reset();
      return;
    }
    if (decode<std::uint32_t>(datagram->data.substr(0, sizeof kVersion)) != kVersion) {
      throw BadInput{"another release of thaw started this sandbox; pause it with that one"};
    }
    carry_out(client, decode<Request>(datagram->data).type, std::move(datagram->fds));
  } catch (const std::exception& error) {
    reply(client.socket.get(), {Reply::Type::kFailed, error.what()});
  }
}

void Keeper::carry_out(Client& client, Request::Type type, std::vector<UniqueFd> files) {
  using enum Request::Type;
  const int socket = client.socket.get();
  switch (type) {
    case kAttach:
      backend_->join_to_init(files.at(0).get());
      client.attached = true;
      return describe(socket);
    case kDescribe: return describe(socket);
    case kConnect: backend_->join_to_init(files.at(0).get()); return reply(socket, {});
    case kSetNetwork:
      backend_->set_network(decode<Network>(read_whole(files.at(0).get(), net::kMaxEncoded)));
      return describe(socket);
    case kTraffic: {
      const auto since = decode<Clock::time_point>(read_whole(files.at(0).get(), net::kMaxEncoded));
      return reply(socket, {}, std::array{memory_file(encode(backend_->traffic_since(since))).get()});
    }
    case kCapture:
      backend_->capture(snapshot_of(std::move(files), {&Snapshot::state, &Snapshot::changes, &Snapshot::memory}));
      reply(socket, {});
      return;
    case kWasHeld: reply(socket, {backend_->vm().was_held() ? Reply::Type::kYes : Reply::Type::kNo}); return;
    case kPause: pause(); break;
    case kKill:
      backend_->vm().monitor().stop();
      console_ = backend_->vm().monitor().stop_reason().console;
      stop_reason_ = "the guest broke its protocol, or stopped answering";
      break;
    case kRemove: remove("the sandbox was removed"); break;
    default: throw BadInput{"an unknown request"};
  }
  client.asked_to_end = true;
}

void Keeper::describe(int socket) const {
  const auto manifest = write_manifest(memory_file(), current_manifest());
  const auto& base = backend_->base();
  std::vector fds{manifest.get(), base.image.get(), base.memory.get(), base.working_set.get()};
  std::erase(fds, -1);
  for (const auto& mount : base.mounts) fds.push_back(mount.get());
  reply(socket, {.message = encode(backend_->jail_gaps())}, fds);
}

// The guest hears no client again, so none is told of a success that the pause does not hold.
void Keeper::pause() {
  SnapshotStore::Draft draft{store_, SnapshotKind::kPaused, id_};
  const auto snapshot = backend_->new_snapshot(current_manifest(), [&](const char* part) { return draft.make(part); });
  backend_->capture(snapshot, [&] {
    draft.commit(snapshot);
    backend_->vm().monitor().kill();
  });
  stop_reason_ = kPaused;
}

void Keeper::remove(std::string why) {
  store_.remove(SnapshotKind::kPaused, id_);
  stop_reason_ = std::move(why);
}

}  // namespace thaw::keeper
