#pragma once

#include <memory>

#include "sandbox/session.h"

namespace thaw {

// A caller's handle on one operation in the guest. One thread may write while another reads.
class Operation {
 public:
  // Sends the request. `start_up` is how long the caller has waited for the VM.
  template <typename Request>
  Operation(std::shared_ptr<Session> session, const Request& request, std::chrono::milliseconds timeout,
            Clock::duration start_up = {})
      : Operation{std::move(session), Request::kType, encode(request), timeout, start_up} {}

  bool write(std::string_view input);
  void close_input();
  void refuse_input();  // For a request that said that it has none.
  void signal(int number);
  std::optional<Output> read();
  Outcome wait();  // Throws unread output away.

  // For an operation that is no command. Throws if it failed, or if the VM did.
  void finish(std::string_view what);

 private:
  Operation(std::shared_ptr<Session> session, exec::Type type, const std::string& request,
            std::chrono::milliseconds timeout, Clock::duration start_up);
  bool over();

  std::shared_ptr<Session> session_;
  std::shared_ptr<OperationState> state_;
};

// The reason, with the console's account of it, on one line.
std::string describe_failure(const Outcome& outcome);

}  // namespace thaw
