#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <span>

#include "base/socket.h"
#include "sandbox/child_process.h"
#include "vmm/protocol.h"

namespace thaw {

// A running `thaw-vmm`. Nothing that it sends is trusted. Any thread may use it.
class Monitor {
 public:
  // Returns when the guest is about to run. Throws BadInput if the monitor refuses its files.
  Monitor(const std::string& program, std::vector<Argument> arguments);

  // A stream socket to the guest's init.
  int channel() const { return channel_.ours.get(); }

  pid_t pid() const { return process_.pid(); }
  const monitor::Started& started() const { return started_; }

  int ended_fd() const { return process_.ended_fd(); }

  // The channel must be idle. Without a `memory_file`, RAM is saved as a difference from the file that it came from.
  void snapshot(int state_file, int changes_file, int memory_file);
  // Joins a stream socket to the init.
  void connect(int socket);
  void record_working_set(int file);

  void kill() const { process_.kill(); }

  // Call when the channel has closed. Makes sure that the monitor is gone, and says why it went.
  monitor::Stopped last_words();

 private:
  void request(const std::string& message, std::span<const int> fds);
  std::string await_answer();
  std::optional<std::string> receive(std::chrono::milliseconds patience);
  monitor::Stopped stop();

  SocketPair control_, channel_;
  ChildProcess process_;
  monitor::Started started_;
  std::mutex mutex_;  // For the control socket, and what follows.
  std::optional<monitor::Stopped> stopped_;
};

}  // namespace thaw
