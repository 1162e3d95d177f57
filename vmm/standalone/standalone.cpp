#include "vmm/standalone/standalone.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <limits>
#include <list>
#include <string>

#include "base/draft.h"
#include "base/error.h"
#include "base/io.h"
#include "base/socket.h"
#include "devices/event_loop.h"
#include "vmm/client/monitor.h"
#include "vmm/protocol.h"
#include "vmm/standalone/disk_stamps.h"
#include "vmm/standalone/jailed_monitor.h"

namespace thaw {
namespace {

// Lets any program reach the guest through a Unix socket, in the way that Firecracker's users know: the client writes
// "CONNECT <port>\n", and reads "OK <number>\n" once the guest has accepted. Every call holds the event loop's lock.
class VsockListener {
 public:
  using Connect = std::function<void(int socket, std::uint32_t port)>;

  VsockListener(EventLoop& loop, Connect connect, std::string path);
  ~VsockListener();

 private:
  struct Client {
    Client(EventLoop& loop, UniqueFd fd) : socket{loop, std::move(fd)} {}
    Watched socket;
    std::string line;
  };

  void accept_clients();
  void read_request(std::list<Client>::iterator client);

  EventLoop& loop_;
  Connect connect_;
  std::string path_;
  Watched listener_;
  std::list<Client> clients_;
};

constexpr std::string_view kVerb = "CONNECT ";
constexpr std::size_t kMaxLine = 32;
constexpr std::size_t kMaxWaitingClients = 64;

// A monitor that was killed leaves its socket behind.
UniqueFd listen_in_place_of_stale(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode) && !connect_unix(path) && errno == ECONNREFUSED) {
    ::unlink(path.c_str());
  }
  return listen_unix(path);
}

VsockListener::VsockListener(EventLoop& loop, Connect connect, std::string path)
    : loop_{loop},
      connect_{std::move(connect)},
      path_{std::move(path)},
      listener_{loop, listen_in_place_of_stale(path_)} {
  accept_clients();
}

VsockListener::~VsockListener() { ::unlink(path_.c_str()); }

void VsockListener::accept_clients() {
  while (UniqueFd socket{::accept4(listener_.fd(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    if (clients_.size() == kMaxWaitingClients) clients_.pop_front();
    read_request(clients_.emplace(clients_.end(), loop_, std::move(socket)));
  }
  listener_.wait(Watched::Until::kReadable, [this] { accept_clients(); });
}

// Byte by byte, because what follows the line belongs to the guest.
void VsockListener::read_request(std::list<Client>::iterator client) {
  auto& line = client->line;
  while (!line.ends_with('\n') && line.size() < kMaxLine) {
    char byte = 0;
    const auto count = ::read(client->socket.fd(), &byte, 1);
    if (count < 0 && errno == EAGAIN) {
      client->socket.wait(Watched::Until::kReadable, [this, client] { read_request(client); });
      return;
    }
    if (count <= 0) break;
    if (byte != '\r') line += byte;
  }
  if (line.starts_with(kVerb) && line.ends_with('\n')) {
    const auto port = parse_number(line.substr(kVerb.size(), line.size() - kVerb.size() - 1));
    if (port && *port <= std::numeric_limits<std::uint32_t>::max()) {
      connect_(client->socket.fd(), static_cast<std::uint32_t>(*port));
    }
  }
  clients_.erase(client);
}

constexpr int kFailed = 125, kSignalExit = 128;

void say(const std::string& message) { write_all(STDERR_FILENO, concat("thaw-vmm: ", message, '\n')); }

// Threads that start later inherit the mask. One that was inherited as ignored, as under `nohup`, stays so.
UniqueFd take_signals(std::initializer_list<int> numbers) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : numbers) {
    struct sigaction action{};
    if (::sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) ::sigaddset(&signals, number);
  }
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd{check(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd")};
}

// A snapshot is never written over: clones may have its memory mapped.
void require_unused(const std::string& folder) {
  if (::access(folder.c_str(), F_OK) == 0)
    throw RequestError{"--snapshot: ", quote(folder), " exists; name a new folder"};
  const auto parent = (std::filesystem::absolute(folder) / "..").lexically_normal();
  if (::access(parent.c_str(), W_OK | X_OK) < 0) {
    throw RequestError{"--snapshot: cannot make ", quote(folder), ": ", describe_errno(errno), "; check the path"};
  }
}

// The guest's end, or a signal, can come in place of any answer.
struct Ended : std::exception {
  explicit Ended(int exit_code) : code{exit_code} {}
  int code;
};

std::optional<int> next_signal(int signals) {
  signalfd_siginfo signal{};
  return ::read(signals, &signal, sizeof signal) > 0 ? std::optional{static_cast<int>(signal.ssi_signo)} : std::nullopt;
}

// Owns the jailed monitor, on the event loop's one thread.
class Supervisor {
 public:
  Supervisor(const MonitorOptions& options, SocketPair control)
      : options_{options},
        ending_signals_{loop_, take_signals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGALRM, SIGUSR2})},
        saving_signal_{loop_, take_signals({SIGUSR1})},
        control_{loop_, std::move(control.ours)},
        jailed_{options, std::move(control.theirs)} {}

  // Returns the exit code.
  int run() {
    try {
      serve();
    } catch (const Ended& ended) {
      if (ended.code != 0) return ended.code;
      if (jailed_.finish(ending_signals_.fd())) return 0;
      if (const auto number = next_signal(ending_signals_.fd())) return kSignalExit + *number;
    }
    return kFailed;
  }

 private:
  void serve() {
    await_answer().as_reply<monitor::Started>();
    std::optional<VsockListener> listener;
    if (!options_.vsock.empty()) listener.emplace(loop_, std::bind_front(&Supervisor::connect, this), options_.vsock);
    watch();
    loop_.run();
  }

  bool has_message(int wait_ms) const {
    std::array waits{pollfd{control_.fd(), POLLIN, 0}, pollfd{ending_signals_.fd(), POLLIN, 0}};
    retry_interrupted([&] { return ::poll(waits.data(), waits.size(), wait_ms); });
    if (const auto number = next_signal(ending_signals_.fd())) throw Ended{kSignalExit + *number};
    return waits.front().revents != 0;
  }

  rpc::Message await_answer() {
    has_message(-1);
    auto answer = rpc::receive(control_.fd(), rpc::Size::kDatagram);
    if (!answer) {
      jailed_.process().kill();
      throw HostError{"the jailed monitor ", jailed_.process().describe_end()};
    }
    if (!answer->is<monitor::Stopped>()) return std::move(*answer);
    const auto reason = answer->as<monitor::Stopped>().reason;
    if (reason == monitor::kGuestReset) throw Ended{0};
    throw GuestError{printable(reason)};
  }

  void request(const auto& message, std::span<const int> fds = {}) {
    rpc::send(control_.fd(), message, fds);
    await_answer().as_reply<monitor::Done>();
  }

  void connect(int socket, std::uint32_t port) {
    try {
      request(monitor::ConnectAndGreet{{port}}, std::array{socket});
    } catch (const RequestError&) {  // NOLINT(bugprone-empty-catch): it has no room, and the client's socket closes.
    }
  }

  // The monitor speaks unasked only at its end.
  void watch() {
    if (has_message(0)) await_answer().as_reply<monitor::Done>();
    while (next_signal(saving_signal_.fd())) {
      if (try_snapshot(options_.snapshot_folder)) throw Ended{0};
    }
    for (auto* source : {&control_, &ending_signals_, &saving_signal_}) {
      source->wait(Watched::Until::kReadable, [this] { watch(); });
    }
  }

  // The guest stays paused after a success, so that its disks remain as the snapshot knows them.
  bool try_snapshot(const std::string& folder) {
    request(monitor::Pause{});
    try {
      if (folder.empty()) throw RequestError{"SIGUSR1 asks for a snapshot, but no --snapshot folder was given"};
      write_snapshot(folder);
      return true;
    } catch (const std::runtime_error& error) {
      request(monitor::Resume{});
      say(concat(error.what(), "; the guest goes on"));
      return false;
    }
  }

  // The folder appears whole or not at all.
  void write_snapshot(std::string folder) {
    while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
    Draft draft{folder + '.'};
    const bool has_scratch = std::ranges::count(options_.disks, DiskKind::kScratch, &MonitorOptions::Disk::kind) != 0;
    const auto state = draft.create("state"), memory = draft.create("memory");
    const auto changes = has_scratch ? draft.create("changes") : UniqueFd{};
    std::vector fds{state.get(), memory.get(), changes.get()};
    std::erase(fds, -1);
    jailed_.make_room_for_a_snapshot();
    request(monitor::Snapshot{}, fds);
    monitor::reserve_mapped_holes(memory.get());
    write_disk_stamps(draft, jailed_.disks());
    for (const int file : fds) check(::fsync(file), "cannot store the snapshot");
    check(::rename(draft.path().c_str(), folder.c_str()), "cannot name the snapshot ", quote(folder));
    draft.keep();
  }

  const MonitorOptions& options_;
  EventLoop loop_;
  Watched ending_signals_, saving_signal_, control_;
  JailedMonitor jailed_;
};

}  // namespace

int run_standalone(const MonitorOptions& options) {
  if (!options.snapshot_folder.empty()) require_unused(options.snapshot_folder);
  return Supervisor{options, SocketPair{SOCK_SEQPACKET}}.run();
}

int run_for_owner(const MonitorOptions& options, int control) {
  JailedMonitor jailed{options, duplicate(control)};
  const bool has_failed = jailed.process().failed();
  return jailed.finish() && !has_failed ? 0 : kFailed;
}

}  // namespace thaw
