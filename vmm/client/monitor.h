#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <span>

#include "base/jail/jailed_process.h"
#include "base/socket.h"
#include "vmm/protocol.h"

namespace thaw {

// A running `thaw-vmm`, in its jail. Nothing that it sends is trusted. Any thread may use it.
class Monitor {
 public:
  struct Launch {
    std::string program;
    std::vector<Argument> arguments;
    jail::Bounds bounds;
    std::uint64_t snapshot_bytes = 0;  // The most that one can take.
  };

  // Returns when the guest is about to run. Throws BadInput if the monitor refuses its files.
  explicit Monitor(const Launch& launch);

  // A stream socket to the guest's init.
  int channel() const { return channel_.ours.get(); }

  pid_t pid() const { return jailed_.process().pid(); }
  const monitor::Started& started() const { return started_; }
  const jail::Gaps& jail_gaps() const { return jail_gaps_; }

  int ended_fd() const { return jailed_.process().ended_fd(); }

  // The channel must be idle. Without a `memory_file`, RAM is saved as a difference from the file that it came from.
  void snapshot(int state_file, int changes_file, int memory_file);
  // Joins a stream socket to the init.
  void connect(int socket);
  void record_working_set(int file);

  void kill() const { jailed_.process().kill(); }
  // As `kill`, for a guest that has failed: the monitor gets a moment to hand over the console's last lines.
  void stop();

  // Call when the channel has closed. Makes sure that the monitor is gone, and says why it went.
  monitor::Stopped stop_reason();

 private:
  void request(const std::string& message, std::span<const int> fds, std::chrono::milliseconds timeout);
  std::string await_answer(std::chrono::milliseconds timeout);
  std::optional<std::string> receive(std::chrono::milliseconds timeout);
  monitor::Stopped finish();

  std::uint64_t snapshot_bytes_;
  SocketPair control_, channel_;
  jail::JailedProcess jailed_;
  jail::Gaps jail_gaps_;
  monitor::Started started_;
  std::timed_mutex mutex_;  // For the control socket, and what follows.
  std::optional<monitor::Stopped> stopped_;
};

}  // namespace thaw
