#include "sandbox/operation.h"

#include <algorithm>

#include "base/units.h"

namespace thaw {
namespace {

// How long a guest may take to start a command, before its timeout begins.
constexpr std::chrono::milliseconds kStartPatience = std::chrono::seconds{30};

}  // namespace

Operation::Operation(std::shared_ptr<Session> session, exec::Type type, const std::string& request,
                     std::chrono::milliseconds timeout, Clock::duration start_up)
    : session_{std::move(session)}, state_{std::make_shared<OperationState>()} {
  if (request.size() > exec::kMaxRequest) {
    throw BadInput{"the arguments and variables take more than ", format_size(exec::kMaxRequest), "; use a file"};
  }
  state_->request = type;
  state_->requested = Clock::now();
  state_->start_up = start_up;
  state_->timeout = timeout;
  state_->deadline = state_->requested + (type == exec::Type::kExec ? kStartPatience : timeout);
  session_->add(state_);
  session_->send(exec::pack({type, state_->id, request}));
}

bool Operation::over() {
  const auto held = session_->lock();
  return state_->outcome.has_value();
}

bool Operation::write(std::string_view input) {
  while (!input.empty()) {
    auto held = session_->lock();
    const auto refused = [this] { return state_->outcome || state_->input_closed; };
    state_->changed.wait(held, [&] { return refused() || state_->input_credit > 0; });
    if (refused()) return false;
    const auto part = input.substr(0, std::min(state_->input_credit, exec::kMaxData));
    state_->input_credit -= part.size();
    held.unlock();
    session_->send(exec::pack({exec::Type::kInput, state_->id, part}));
    input.remove_prefix(part.size());
  }
  return true;
}

void Operation::close_input() {
  auto held = session_->lock();
  if (std::exchange(state_->input_closed, true) || state_->outcome) return;
  held.unlock();
  session_->send(exec::pack(state_->id, exec::InputEnd{}));
}

void Operation::refuse_input() {
  const auto held = session_->lock();
  state_->input_closed = true;
}

void Operation::signal(int number) {
  if (!over()) session_->send(exec::pack(state_->id, exec::Signal{number}));
}

std::optional<Output> Operation::read() {
  auto held = session_->lock();
  state_->changed.wait(held, [this] { return state_->outcome || !state_->output.empty(); });
  if (state_->output.empty()) return std::nullopt;
  auto output = std::move(state_->output.front());
  state_->output.pop_front();

  state_->output_consumed += exec::output_cost(output.data.size());
  if (!state_->outcome && state_->output_consumed >= exec::kCreditStep) {
    const auto amount = std::exchange(state_->output_consumed, 0);
    state_->output_charged -= amount;
    held.unlock();
    session_->send(exec::pack(state_->id, exec::OutputCredit{static_cast<std::uint32_t>(amount)}));
  }
  return output;
}

Outcome Operation::wait() {
  while (read()) {
  }
  const auto held = session_->lock();
  return state_->outcome.value_or(Outcome{});
}

void Operation::finish(std::string_view what) {
  const auto outcome = wait();
  if (outcome.status != Status::kExited) throw std::runtime_error{concat(what, ": ", describe_failure(outcome))};
  if (state_->error != 0) throw std::system_error{state_->error, std::generic_category(), std::string{what}};
}

std::string describe_failure(const Outcome& outcome) {
  // A panic's first line gives its cause; the rest is a trace.
  std::string_view console = outcome.console;
  for (const std::string_view mark : {"thaw-init: ", "Kernel panic"}) {
    const auto at = console.find(mark);
    if (at == std::string_view::npos) continue;
    console.remove_prefix(at);
    return concat(outcome.failure, " (", printable(console.substr(0, console.find_first_of("\r\n"))), ')');
  }
  return outcome.failure;
}

}  // namespace thaw
