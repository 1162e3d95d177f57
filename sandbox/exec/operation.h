#pragma once

#include <memory>

#include "sandbox/exec/session.h"

namespace thaw {

// The guest's refusal, as opposed to a failure of the host's.
class GuestError : public std::system_error {
 public:
  GuestError(int error, const std::string& what) : std::system_error{error, std::generic_category(), what} {}
};

// A caller's handle on one operation in the guest. One thread may write while another reads.
// Destroying it detaches an operation that is not over.
class Operation {
 public:
  // Both send the request. `start_up` is how long the caller has waited for the VM.
  Operation(std::shared_ptr<Session> session, const exec::Exec& request, Clock::duration start_up = {});
  template <typename Request>
  Operation(std::shared_ptr<Session> session, const Request& request) : Operation{std::move(session), Request::kType} {
    begin(encode(request), kReplyTimeout);
  }
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  bool write(std::string_view input);
  void close_input();
  void detach();

  // Both do nothing once it is over.
  void send(exec::Type type, std::string_view payload);
  template <typename Message>
  void send(const Message& message) {
    send(Message::kType, encode(message));
  }

  std::optional<int> await_start();         // A command's process id, or none if it has not come to that.
  bool falls_silent(Clock::duration time);  // Whether `read` would wait for longer than this.
  std::optional<Piece> read();
  Outcome wait();                                          // Throws unread output away.
  const OperationState& state() const { return *state_; }  // Only after `wait`.

  // For an operation that is no command. Throws GuestError if it failed, and std::runtime_error if the VM did.
  void finish(std::string_view what);

 private:
  Operation(std::shared_ptr<Session> session, exec::Type type);
  void begin(const std::string& request, std::chrono::milliseconds timeout);
  void pass_turn(bool to_guest);

  std::shared_ptr<Session> session_;
  std::shared_ptr<OperationState> state_ = std::make_shared<OperationState>();
};

// The reason, with the console's account of it, on one line.
std::string describe_failure(const Outcome& outcome);

}  // namespace thaw
