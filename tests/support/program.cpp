#include "tests/support/program.h"

#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/text.h"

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

std::string proc_file(pid_t pid, std::string_view name) {
  std::ostringstream text;
  text << std::ifstream{concat("/proc/", pid, '/', name)}.rdbuf();
  return text.str();
}

std::string proc_link(pid_t pid, std::string_view name) {
  std::error_code gone;
  return std::filesystem::read_symlink(concat("/proc/", pid, '/', name), gone);
}

std::string field_in(const std::string& text, std::string_view label) {
  const auto at = ('\n' + text).find(concat('\n', label));
  if (at == std::string::npos) return concat("(no ", label, ')');
  const auto start = at + label.size();
  std::istringstream words{text.substr(start, text.find('\n', start) - start)};
  std::string joined;
  for (std::string word; words >> word;) joined += concat(joined.empty() ? "" : " ", word);
  return joined;
}

std::vector<pid_t> children_named(pid_t parent, std::string_view name) {
  std::vector<pid_t> found;
  for (const auto& thread : list_folder(concat("/proc/", parent, "/task"))) {
    std::istringstream children{proc_file(parent, concat("task/", thread, "/children"))};
    for (pid_t child = 0; children >> child;) {
      if (proc_file(child, "comm") == concat(name, '\n')) found.push_back(child);
    }
  }
  return found;
}

// Its first thread may be dead while the others still end.
bool has_ended(pid_t pid) {
  const auto status = proc_file(pid, "status");
  return status.empty() || (field_in(status, "State:").starts_with('Z') && field_in(status, "Threads:") == "1");
}

std::string cgroup_of(pid_t pid) { return "/sys/fs/cgroup" + field_in(proc_file(pid, "cgroup"), "0::"); }

}  // namespace thaw::test
