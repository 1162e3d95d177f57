#include "tests/support/program.h"

#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/error.h"

namespace thaw::test {
namespace {

// Only a hang comes near this, even in the emulated host.
constexpr int kSilenceMs = 10 * 60 * 1000;

}  // namespace

std::string built(std::string_view name) { return concat(THAW_BUILD_DIR, '/', name); }
std::string checked_out(std::string_view name) { return concat(THAW_SOURCE_DIR, '/', name); }

Program::Program(const Argv& argv) {
  std::signal(SIGPIPE, SIG_IGN);
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, in_.read_end.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, out_.write_end.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, err_.write_end.get(), STDERR_FILENO);
  posix_spawnattr_t attributes{};
  ::posix_spawnattr_init(&attributes);
  sigset_t all;
  ::sigfillset(&all);
  ::posix_spawnattr_setsigdefault(&attributes, &all);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  const auto words = pointers_to(argv);
  errno = ::posix_spawnp(&pid_, words.front(), &actions, &attributes, words.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (errno != 0) throw_errno("starting ", argv.front());
  in_.read_end.reset();
  out_.write_end.reset();
  err_.write_end.reset();
  set_nonblocking(in_.write_end.get());
}

Program::~Program() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

// Returns false once both outputs have ended.
bool Program::pump(std::string_view& input) {
  if (!out_.read_end && !err_.read_end) return false;
  std::array waits{pollfd{out_.read_end.get(), POLLIN, 0}, pollfd{err_.read_end.get(), POLLIN, 0},
                   pollfd{input.empty() ? -1 : in_.write_end.get(), POLLOUT, 0}};
  if (::poll(waits.data(), waits.size(), kSilenceMs) == 0)
    throw std::runtime_error{"it hangs after: " + ran_.out + ran_.err};
  const auto take = [](const pollfd& wait, UniqueFd& pipe, std::string& text) {
    if (wait.revents == 0) return;
    std::array<char, 65536> buffer{};
    const auto count = read_some(pipe.get(), buffer);
    text.append(buffer.data(), count);
    if (count == 0) pipe.reset();
  };
  take(waits[0], out_.read_end, ran_.out);
  take(waits[1], err_.read_end, ran_.err);
  if (waits[2].revents != 0) {
    const auto count = ::write(in_.write_end.get(), input.data(), input.size());
    input.remove_prefix(count < 0 ? input.size() : static_cast<std::size_t>(count));
  }
  return true;
}

bool Program::await_output(std::string_view text) {
  std::string_view none;
  while (ran_.out.find(text) == std::string::npos) {
    if (!pump(none)) return false;
  }
  return true;
}

Ran Program::finish(std::string_view input) {
  while (!input.empty() && pump(input)) {
  }
  in_.write_end.reset();
  return finish_with_input_open();
}

Ran Program::finish_with_input_open() {
  for (std::string_view none; pump(none);) {
  }
  int status = 0;
  check(::waitpid(std::exchange(pid_, 0), &status, 0), "waitpid");
  ran_.code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return ran_;
}

bool eventually(const std::function<bool()>& condition) {
  using namespace std::chrono_literals;
  for (const auto end = std::chrono::steady_clock::now() + 2min; !condition(); std::this_thread::sleep_for(20ms)) {
    if (std::chrono::steady_clock::now() > end) return false;
  }
  return true;
}

}  // namespace thaw::test
