#pragma once

#include <termios.h>

#include <future>
#include <optional>

#include "base/jail/jailed_process.h"
#include "base/unique_fd.h"
#include "vmm/options.h"

namespace thaw {

// Copies between our standard streams and the console's socket, so that the monitor never holds a terminal.
// One is raw meanwhile, so that Ctrl-C is the guest's and Ctrl-] ours.
class Terminal {
 public:
  Terminal(UniqueFd console, bool takes_input);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  // Once the monitor has ended. Waits a moment for its last output to be taken.
  ~Terminal();

 private:
  bool take_over_input();

  std::optional<termios> saved_mode_;
  std::future<void> output_ended_;
};

// This program, started again inside the jail, with the options' files open. A process cannot enter a PID namespace
// itself, and what needs paths or a terminal has to stay outside.
class JailedMonitor {
 public:
  // It takes its requests from `control`.
  JailedMonitor(const MonitorOptions& options, UniqueFd control);

  const ChildProcess& process() const { return jailed_->process(); }  // NOLINT(bugprone-unchecked-optional-access)

  // Before it writes a snapshot there.
  void make_room_in(int file);

 private:
  std::uint64_t snapshot_bytes_ = 0;
  std::optional<Terminal> terminal_;
  std::optional<jail::JailedProcess> jailed_;
};

}  // namespace thaw
