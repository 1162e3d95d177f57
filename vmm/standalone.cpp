#include "vmm/standalone.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <memory>

#include "vmm/console.h"
#include "vmm/vsock_listener.h"

namespace thaw {
namespace {

constexpr int kSignalExit = 128;

void say(const std::string& message) { write_all(STDERR_FILENO, concat("thaw-vmm: ", message, '\n')); }

// Threads that start later inherit the mask.
UniqueFd take_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) ::sigaddset(&signals, number);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd{check(::signalfd(-1, &signals, SFD_CLOEXEC), "signalfd")};
}

// A snapshot is never written over: clones may have its memory mapped.
void require_unused(const std::string& folder) {
  if (::access(folder.c_str(), F_OK) == 0) throw BadInput{"--snapshot: ", quote(folder), " exists; name a new folder"};
}

// The folder appears whole or not at all.
void write_snapshot(Machine& machine, std::string folder) {
  while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
  auto draft = folder + ".XXXXXX";
  if (::mkdtemp(draft.data()) == nullptr) throw_errno("cannot make a folder beside ", quote(folder));
  const std::array paths{draft + "/state", draft + "/memory", draft + "/changes"};
  try {
    const auto state = open_file(paths[0], O_WRONLY | O_CREAT), memory = open_file(paths[1], O_WRONLY | O_CREAT);
    const auto changes = machine.board().scratch() != nullptr ? open_file(paths[2], O_WRONLY | O_CREAT) : UniqueFd{};
    machine.snapshot(state.get(), {.memory = memory.get(), .changes = changes.get()});
    for (const int file : {state.get(), memory.get(), changes.get()}) {
      if (file >= 0) check(::fsync(file), "cannot store the snapshot");
    }
    check(::rename(draft.c_str(), folder.c_str()), "cannot name the snapshot ", quote(folder));
  } catch (...) {
    for (const auto& path : paths) ::unlink(path.c_str());
    ::rmdir(draft.c_str());
    throw;
  }
}

// The guest stays paused after a success, so that its disks remain as the snapshot knows them.
bool try_snapshot(Machine& machine, const std::string& folder) {
  try {
    if (folder.empty()) throw BadInput{"SIGUSR1 asks for a snapshot, but no --snapshot folder was given"};
    write_snapshot(machine, folder);
    return true;
  } catch (const std::runtime_error& error) {
    say(concat(error.what(), "; the guest goes on"));
    machine.resume();
    return false;
  }
}

}  // namespace

int run_standalone(Machine& machine, const MonitorOptions& options) {
  if (!options.snapshot_folder.empty()) require_unused(options.snapshot_folder);
  const auto signals = take_signals();
  const auto close_listener = [&machine](VsockListener* listener) {
    const auto held = machine.loop().lock();
    std::default_delete<VsockListener>{}(listener);
  };
  std::unique_ptr<VsockListener, decltype(close_listener)> listener{nullptr, close_listener};
  if (!options.vsock.empty()) {
    listener.reset(std::make_unique<VsockListener>(machine.loop(), machine.board().vsock(), options.vsock).release());
  }
  std::optional<ConsoleInput> console;
  if (options.console) console.emplace();
  machine.start();

  while (true) {
    std::array waits{pollfd{machine.ended_fd(), POLLIN, 0}, pollfd{signals.get(), POLLIN, 0},
                     pollfd{console ? console->fd() : -1, POLLIN, 0}};
    ::poll(waits.data(), waits.size(), console ? console->timeout() : -1);
    if (const auto ending = waits[0].revents != 0 ? machine.ending() : std::nullopt) {
      if (ending->by_guest) return 0;
      throw std::runtime_error{ending->reason};
    }
    if (waits[1].revents != 0) {
      signalfd_siginfo signal{};
      check(::read(signals.get(), &signal, sizeof signal), "reading a signal");
      if (signal.ssi_signo != SIGUSR1) return kSignalExit + static_cast<int>(signal.ssi_signo);
      if (try_snapshot(machine, options.snapshot_folder)) return 0;
    }
    if (console) console->pump(machine, waits[2].revents != 0);
  }
}

}  // namespace thaw
