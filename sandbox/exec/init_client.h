#pragma once

#include <atomic>
#include <memory>

#include "sandbox/exec/execution.h"

namespace thaw {

// Requests to a guest's init, under whichever monitor. Any thread may use it. Its operations end with it.
class InitClient {
 public:
  // A new connection begins with the init's greeting; one that has come through a snapshot does not.
  enum class Connection { kNew, kRestored };

  InitClient(Session::Peer peer, Connection connection);
  InitClient(const InitClient&) = delete;
  InitClient& operator=(const InitClient&) = delete;
  ~InitClient() { session_->close(); }

  // Throws if the guest ends first.
  void await_greeting();

  // Gives the guest its own entropy and the right time. Call it before any command, once the guest runs.
  // It travels with the next request, or with `flush`.
  // The first command's `start_ms` counts the time since `requested` too.
  void wake(Clock::time_point requested, std::uint64_t new_disk_bytes = 0);
  void flush() { session_->send({}); }

  // The image's variables, which go under those of every command. Call it before any.
  void use_environment(Variables env) { image_env_ = std::move(env); }

  std::unique_ptr<Execution> execute(Command command, ExecContext context = {});
  Process start(Command command, ExecContext context = {}) {
    return Process{execute(std::move(command), std::move(context))};
  }
  // For any other request.
  std::unique_ptr<Operation> ask(const auto& request) { return std::make_unique<Operation>(session_, request); }
  GuestFiles files(const Command& defaults = {}) { return {session_, UserAndDir{defaults}}; }
  bool is_open() { return session_->is_open(); }

  // Calls `take_snapshot` while the connection is idle, whatever is under way.
  void while_frozen(const std::function<void()>& take_snapshot);

  // For a template. `warm_up` returns false if the image cannot run that interpreter.
  void preload(std::vector<std::string> paths);
  bool warm_up(Workload workload, std::chrono::milliseconds timeout);
  void sync();

 private:
  std::shared_ptr<OperationState> greeting_;
  std::shared_ptr<Session> session_;
  std::atomic<Clock::duration> start_up_{};
  Variables image_env_;
};

}  // namespace thaw
