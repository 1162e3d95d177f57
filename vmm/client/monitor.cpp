#include "vmm/client/monitor.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>

#include "base/io.h"
#include "guest/protocol.h"
#include "sandbox/store/stored_files.h"

namespace thaw {
namespace {

using namespace std::chrono_literals;

// For what moves a guest's memory from or to a slow disk, and for anything else.
constexpr auto kDiskTimeout = 10min;
constexpr auto kAnswerTimeout = 30s;
// When the init dies, its connection closes before the kernel has finished its panic.
constexpr auto kStopReasonTimeout = 2s;
constexpr auto kStopTimeout = 1s;

constexpr const char* kSilent = "the guest no longer answers";

std::vector<Argument> with_sockets(std::vector<Argument> arguments, int control, int channel) {
  arguments.push_back({"--control=fd:", control});
  arguments.push_back({concat("--channel=", exec::kPort, "=fd:"), channel});
  arguments.push_back({"--report-jail"});
  return arguments;
}

// Its filter lets it neither copy a descriptor nor map a file, so it could keep one only in its table or in a request
// that it has not read. Some hosts do not show the table.
bool has_let_go_of(std::span<const int> files, pid_t pid, int control) {
  if (int unread = 0; ::ioctl(control, SIOCOUTQ, &unread) == 0 && unread != 0) return false;
  const auto table = concat("/proc/", pid, "/fd/");
  if (::access(table.c_str(), R_OK) != 0) return true;
  return std::ranges::none_of(list_folder(table), [&](const std::string& fd) {
    return std::ranges::any_of(files, [&](int file) { return leads_to(table + fd, file); });
  });
}

}  // namespace

Monitor::Monitor(const Launch& launch)
    : snapshot_bytes_{launch.snapshot_bytes},
      control_{SOCK_SEQPACKET},
      channel_{SOCK_STREAM},
      jailed_{launch.program, with_sockets(launch.arguments, control_.theirs.get(), channel_.theirs.get()),
              launch.bounds} {
  control_.theirs.reset();
  channel_.theirs.reset();
  jail_gaps_ = monitor::unpack<monitor::Jailed>(await_answer(kDiskTimeout)).gaps;
  started_ = monitor::unpack<monitor::Started>(await_answer(kAnswerTimeout));
  if (const auto version = started_.version; version != monitor::kVersion) {
    throw std::runtime_error{concat(quote(launch.program), " speaks version ", version, " instead of ",
                                    monitor::kVersion, "; install it together with this library")};
  }
}

// Returns none if the monitor has gone, or is silent.
std::optional<std::string> Monitor::receive(std::chrono::milliseconds timeout) {
  if (!becomes_readable(control_.ours.get(), Clock::now() + timeout)) return std::nullopt;
  auto datagram = receive_datagram(control_.ours.get());
  if (!datagram) return std::nullopt;
  if (monitor::type_of(datagram->data) != monitor::Type::kStopped) return std::move(datagram->data);
  const auto stopped = monitor::unpack<monitor::Stopped>(datagram->data);
  stopped_ = {.reason = printable(stopped.reason), .console = stopped.console};
  return std::nullopt;
}

std::string Monitor::await_answer(std::chrono::milliseconds timeout) {
  const auto answer = receive(timeout);
  if (!answer) throw std::runtime_error{finish().reason};
  if (monitor::type_of(*answer) == monitor::Type::kFailed) monitor::unpack<monitor::Failed>(*answer).raise();
  return *answer;
}

// A monitor that answers without reading would otherwise fill the socket, and hold us here.
void Monitor::request(const std::string& message, std::span<const int> fds, std::chrono::milliseconds timeout) {
  const std::lock_guard held{mutex_};
  pollfd room{.fd = control_.ours.get(), .events = POLLOUT, .revents = 0};
  if (::poll(&room, 1, 0) == 0) throw std::runtime_error{finish().reason};
  send_datagram(room.fd, message, fds);
  monitor::unpack<monitor::Done>(await_answer(timeout));
}

void Monitor::snapshot(int state_file, int changes_file, int memory_file) {
  const bool is_whole = memory_file >= 0;
  const auto files =
      is_whole ? std::vector{state_file, memory_file, changes_file} : std::vector{state_file, changes_file};
  if (std::ranges::any_of(files, jail::lies_in_memory)) jailed_.make_room_for_files(snapshot_bytes_);
  request(is_whole ? monitor::pack(monitor::Snapshot{}) : monitor::pack(monitor::SaveChanges{}), files, kDiskTimeout);
  // Only a fork's files take seals, which hold even against a descriptor that is kept.
  for (const int file : files) ::fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK);
  const std::lock_guard held{mutex_};
  if (has_let_go_of(files, pid(), control_.ours.get())) return;
  stopped_ = {.reason = "the monitor kept a snapshot's files, with which it could change the copies", .console = {}};
  throw std::runtime_error{finish().reason};
}

void Monitor::connect(int socket) {
  request(monitor::pack(monitor::Connect{exec::kPort}), std::array{socket}, kAnswerTimeout);
}

void Monitor::record_working_set(int file) {
  request(monitor::pack(monitor::RecordWorkingSet{}), std::array{file}, kDiskTimeout);
}

void Monitor::stop() {
  if (const std::unique_lock held{mutex_, kStopTimeout}; held && !stopped_) {
    const auto message = monitor::pack(monitor::Stop{});
    ::send(control_.ours.get(), message.data(), message.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    try {
      receive(kStopTimeout);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it is killed without its last words.
    }
    stopped_ = {.reason = kSilent, .console = stopped_ ? stopped_->console : ""};
  }
  kill();
}

monitor::Stopped Monitor::finish() {
  const bool was_gone = has_hung_up(control_.ours.get());
  kill();
  if (!stopped_) stopped_ = {.reason = was_gone ? "the monitor " + jailed_.describe_end() : kSilent, .console = {}};
  return *stopped_;
}

// A guest may close its connection and live on, so it is asked for its console.
monitor::Stopped Monitor::stop_reason() {
  std::unique_lock held{mutex_};
  try {
    if (!stopped_) receive(kStopReasonTimeout);
  } catch (const std::runtime_error& error) {
    stopped_ = {.reason = concat("the monitor broke its protocol: ", error.what()), .console = {}};
  }
  if (!stopped_ && !has_hung_up(control_.ours.get())) {
    held.unlock();
    stop();
    held.lock();
  }
  return finish();
}

}  // namespace thaw
