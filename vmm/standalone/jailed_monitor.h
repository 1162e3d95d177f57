#pragma once

#include <termios.h>

#include <future>
#include <memory>
#include <optional>

#include "base/io.h"
#include "base/jail/jailed_process.h"
#include "base/unique_fd.h"
#include "vmm/board.h"
#include "vmm/options.h"

namespace thaw {

// Copies between our standard streams and the console's socket, so that the monitor never holds a terminal.
// One is raw meanwhile, so that Ctrl-C is the guest's and Ctrl-] ours.
class Terminal {
 public:
  Terminal(UniqueFd console, bool takes_input);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  // Once the monitor has ended. Waits until its last output has been taken, or `interrupt` is readable.
  // Returns whether all of it has been written.
  bool finish(int interrupt);

 private:
  bool take_over_input();

  std::optional<termios> saved_mode_;
  std::shared_ptr<Event> output_ended_ = std::make_shared<Event>();
  std::future<bool> is_whole_;
};

// This program, started again inside the jail, with the options' files open. A process cannot enter a PID namespace
// itself, and what needs paths or a terminal has to stay outside.
class JailedMonitor {
 public:
  // It takes its requests from `control`.
  JailedMonitor(const MonitorOptions& options, UniqueFd control);

  const ChildProcess& process() const { return jailed_->process(); }  // NOLINT(bugprone-unchecked-optional-access)

  const std::vector<DiskFile>& disks() const { return disks_; }

  void make_room_for_a_snapshot();

  // Ends it, and then as `Terminal::finish`.
  bool finish(int interrupt = -1);

 private:
  std::uint64_t snapshot_bytes_ = 0;
  std::vector<DiskFile> disks_;
  std::optional<Terminal> terminal_;
  std::optional<jail::JailedProcess> jailed_;
};

}  // namespace thaw
