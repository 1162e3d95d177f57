#include "sandbox/monitor.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "guest/protocol.h"

namespace thaw {
namespace {

using namespace std::chrono_literals;

// A snapshot of much memory, to a slow disk, is the longest that the monitor has to do.
constexpr auto kAnswerPatience = 10min;
// When the init dies, its connection closes before the kernel has finished its panic.
constexpr auto kLastWordsPatience = 2s;

std::vector<Argument> with_sockets(std::vector<Argument> arguments, int control, int channel) {
  arguments.push_back({"--control=fd:", control});
  arguments.push_back({concat("--channel=", exec::kPort, "=fd:"), channel});
  arguments.push_back({"--no-console"});
  return arguments;
}

}  // namespace

Monitor::Monitor(const std::string& program, std::vector<Argument> arguments)
    : control_{SOCK_SEQPACKET},
      channel_{SOCK_STREAM},
      process_{program, with_sockets(std::move(arguments), control_.theirs.get(), channel_.theirs.get())} {
  control_.theirs.reset();
  channel_.theirs.reset();
  started_ = monitor::unpack<monitor::Started>(await_answer());
  if (const auto version = started_.version; version != monitor::kVersion) {
    throw std::runtime_error{concat(quote(program), " speaks version ", version, " instead of ", monitor::kVersion,
                                    "; install it together with this library")};
  }
}

// Returns none if the monitor has gone, or is silent.
std::optional<std::string> Monitor::receive(std::chrono::milliseconds patience) {
  pollfd wait{.fd = control_.ours.get(), .events = POLLIN, .revents = 0};
  if (retry_interrupted([&] { return ::poll(&wait, 1, static_cast<int>(patience.count())); }) <= 0) return std::nullopt;
  auto datagram = receive_datagram(wait.fd);
  if (!datagram) return std::nullopt;
  if (monitor::type_of(datagram->data) != monitor::Type::kStopped) return std::move(datagram->data);
  const auto stopped = monitor::unpack<monitor::Stopped>(datagram->data);
  stopped_ = {.reason = printable(stopped.reason), .console = stopped.console};
  return std::nullopt;
}

std::string Monitor::await_answer() {
  const auto answer = receive(kAnswerPatience);
  if (!answer) throw std::runtime_error{stop().reason};
  if (monitor::type_of(*answer) != monitor::Type::kFailed) return *answer;
  const auto failed = monitor::unpack<monitor::Failed>(*answer);
  if (failed.bad_input) throw BadInput{printable(failed.message)};
  throw std::runtime_error{printable(failed.message)};
}

void Monitor::request(const std::string& message, std::span<const int> fds) {
  const std::lock_guard held{mutex_};
  send_datagram(control_.ours.get(), message, fds);
  monitor::unpack<monitor::Done>(await_answer());
}

void Monitor::snapshot(int state_file, int changes_file, int memory_file) {
  if (memory_file < 0) {
    request(monitor::pack(monitor::SaveChanges{}), std::array{state_file, changes_file});
  } else {
    request(monitor::pack(monitor::Snapshot{}), std::array{state_file, memory_file, changes_file});
  }
}

void Monitor::connect(int socket) { request(monitor::pack(monitor::Connect{exec::kPort}), std::array{socket}); }

void Monitor::record_working_set(int file) { request(monitor::pack(monitor::RecordWorkingSet{}), std::array{file}); }

monitor::Stopped Monitor::stop() {
  pollfd wait{.fd = control_.ours.get(), .events = 0, .revents = 0};
  const bool was_gone = ::poll(&wait, 1, 0) > 0;
  kill();
  if (!stopped_) {
    stopped_ = {.reason = was_gone ? "the monitor " + process_.describe_end() : "the guest no longer answers",
                .console = {}};
  }
  return *stopped_;
}

monitor::Stopped Monitor::last_words() {
  const std::lock_guard held{mutex_};
  try {
    if (!stopped_) receive(kLastWordsPatience);
  } catch (const std::runtime_error& error) {
    stopped_ = {.reason = concat("the monitor broke its protocol: ", error.what()), .console = {}};
  }
  return stop();
}

}  // namespace thaw
