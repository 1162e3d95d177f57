#include "bench/peer.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>

#include "base/io.h"
#include "base/units.h"

namespace thaw::bench {
namespace {

constexpr int kTimeoutMs = 120'000;

bool skip_line(ByteQueue& received) {
  const auto end = received.view().find('\n');
  received.pop(end == std::string_view::npos ? received.size() : end + 1);
  return end != std::string_view::npos;
}

}  // namespace

// Unlike thaw-vmm, a peer would outlive a harness that is killed, so it stays in our process group and gets our Ctrl-C.
void PeerInstance::spawn(const std::string& program, std::vector<Argument> arguments) {
  program_ = program;
  process_ = std::make_unique<ChildProcess>(program, std::move(arguments), Placement{.own_session = false});
}

void PeerInstance::end_phase(std::string name) {
  phases_.push_back({std::move(name), phases_.empty() ? requested_ : phases_.back().end, Clock::now()});
}

bool PeerInstance::has_ended() const { return is_readable(process_->ended_fd()); }

void PeerInstance::await_readable(int fd) const {
  std::array waits{pollfd{fd, POLLIN, 0}, pollfd{process_->ended_fd(), POLLIN, 0}};
  check(retry_interrupted([&] { return ::poll(waits.data(), waits.size(), kTimeoutMs); }), "poll");
  if (waits[1].revents != 0) throw std::runtime_error{concat(quote(program_), ' ', process_->describe_end())};
  if (waits[0].revents == 0) throw std::runtime_error{concat(quote(program_), " does not answer")};
}

// Peeks, since what follows the line is another reader's.
std::string PeerInstance::read_line(int fd) const {
  std::string line;
  while (!line.ends_with('\n')) {
    await_readable(fd);
    std::array<char, 1024> buffer{};
    const auto count = ::recv(fd, buffer.data(), buffer.size(), MSG_PEEK);
    if (count <= 0) throw std::runtime_error{concat(quote(program_), " closed a connection")};
    const std::string_view seen{buffer.data(), static_cast<std::size_t>(count)};
    const auto size = std::min(seen.find('\n'), seen.size() - 1) + 1;
    line.append(buffer.data(), read_some(fd, std::span{buffer}.first(size)));
  }
  line.pop_back();
  return line;
}

void PeerInstance::attach(UniqueFd socket, bool skip_first_line) {
  socket_ = std::move(socket);
  init_ = std::make_shared<InitClient>(
      InitClient::Peer{.socket = socket_.get(),
                       .kill = [] {},
                       .stop_reason = [] { return monitor::Stopped{.reason = "the connection closed"}; },
                       .skip_preamble = skip_first_line ? skip_line : nullptr},
      InitClient::Connection::kNew);
  init_->wake(requested_);
}

void PeerInstance::detach() {
  if (init_) std::exchange(init_, nullptr)->close();
  socket_.reset();
}

Ran run_program(const std::vector<std::string>& argv, const std::vector<std::string>& env) {
  Pipe out;
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, out.write_end.get(), STDOUT_FILENO);
  pid_t pid = 0;
  errno =
      ::posix_spawn(&pid, argv.front().c_str(), &actions, nullptr, pointers_to(argv).data(), pointers_to(env).data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (errno != 0) throw_errno("cannot run ", quote(argv.front()));
  out.write_end.reset();
  Ran ran{.out = read_to_end(out.read_end.get(), kGiB)};
  ::waitpid(pid, &ran.status, 0);
  return ran;
}

std::string version_of(std::string_view option, const std::string& program) {
  try {
    const auto text = run_program({program, "--version"}).out;
    return text.substr(0, text.find('\n'));
  } catch (const std::system_error& error) {
    throw RequestError{option, ": ", error.what(), "; give the program's path"};
  }
}

}  // namespace thaw::bench
