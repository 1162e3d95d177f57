#pragma once

#include <optional>

#include "base/jail/jailed_process.h"
#include "vmm/options.h"
#include "vmm/standalone/terminal.h"

namespace thaw {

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
