#pragma once

#include <atomic>
#include <memory>

#include "sandbox/operation.h"

namespace thaw {

// Requests to a guest's init, under whichever monitor. Any thread may use it. The VM ends with it.
class InitClient {
 public:
  static constexpr exec::User kUser{.uid = 1000, .gid = 1000};

  // A new connection begins with the init's greeting; one that has come through a snapshot does not.
  enum class Connection { kNew, kRestored };

  InitClient(Session::Peer peer, Connection connection);
  InitClient(const InitClient&) = delete;
  InitClient& operator=(const InitClient&) = delete;
  ~InitClient() { session_->close(); }

  // Throws if the guest ends first.
  void await_greeting();

  // Gives the guest its own entropy and the right time. Call it before any command, once the guest runs.
  // The first command's `start_ms` counts the time since `requested` too.
  void wake(Clock::time_point requested);

  Process start(const Command& command, exec::User user = kUser);
  void write_file(const std::string& path, std::string_view contents, std::uint32_t mode);

  void preload(std::vector<std::string> paths);

  // Before a snapshot. No operation may be under way.
  void sync();

 private:
  std::shared_ptr<OperationState> greeting_;
  std::shared_ptr<Session> session_;
  std::atomic<Clock::duration> start_up_{};
};

}  // namespace thaw
