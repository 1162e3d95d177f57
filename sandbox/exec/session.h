#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "base/unique_fd.h"
#include "sandbox/exec/operation_state.h"
#include "vmm/protocol.h"

namespace thaw {

// The host's side of the exec protocol, towards a guest that may be hostile.
//
// A thread of its own takes in frames and watches deadlines. It never writes, and credit bounds what it has to keep,
// so it never blocks the guest or a caller. Any breach of the protocol ends the VM.
class Session {
 public:
  // The VM behind the socket.
  struct Peer {
    int socket;
    std::function<void()> kill;                     // For a guest that breaks the protocol or a deadline.
    std::function<monitor::Stopped()> stop_reason;  // After that, or once the socket has closed.
    std::function<bool()> was_held;                 // Optional: whether a snapshot has stopped the guest just now.
    GuestClock clock;                               // Optional.
    // Optional: takes off the stream what comes before the first frame, and returns false if there is more of that.
    std::function<bool(ByteQueue&)> skip_preamble;
  };

  // A guest that is booting greets us: `hello` is then the operation that awaits that, under number zero.
  Session(Peer peer, std::shared_ptr<OperationState> hello);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { close(); }

  // Ends every operation. After this, the peer is not used again.
  void close();

  // Numbers the operation, and watches its deadline. If the VM has ended, it fails at once.
  void add(const std::shared_ptr<OperationState>& operation);

  // Frames for a VM that has ended are dropped.
  void send(std::string_view frames);
  // What `make` returns goes ahead of whatever is sent next, in the same packet.
  void send_first(std::function<std::string()> make);

  void set_deadline(OperationState& operation, Clock::time_point deadline);  // Under the lock.
  bool is_open();

  // Keeps other threads from sending.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock_sending() { return std::unique_lock{sending_}; }
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock{mutex_}; }

 private:
  void listen();
  monitor::Stopped read_loop();
  void deliver(ByteQueue& received);
  bool check_deadlines();
  void set_timer();

  Peer peer_;
  UniqueFd timer_;

  std::recursive_mutex sending_;  // Keeps frames whole. Never taken under `mutex_`.
  bool can_send_ = true;
  std::function<std::string()> first_;

  std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<OperationState>> operations_;
  std::uint32_t last_id_ = 0;
  Clock::time_point timer_due_ = Clock::time_point::max();
  bool closing_ = false;
  std::optional<monitor::Stopped> ended_;

  std::thread listener_;
};

}  // namespace thaw
