#include "sandbox/exec/operation.h"

#include <algorithm>

#include "base/units.h"

namespace thaw {
namespace {

// How long a guest may take to start a command, before its timeout begins.
constexpr std::chrono::seconds kStartTimeout{30};

}  // namespace

Operation::Operation(std::shared_ptr<Session> session, exec::Type type) : session_{std::move(session)} {
  state_->request = type;
}

Operation::Operation(std::shared_ptr<Session> session, const exec::Exec& request, Clock::duration start_up)
    : Operation{std::move(session), exec::Type::kExec} {
  state_->start_up = start_up;
  state_->timeout = std::chrono::milliseconds{request.timeout_ms};
  state_->input_closed = !request.has_input;
  const bool may_wait = !request.context.empty() || !request.warm.empty();
  begin(encode(request), may_wait ? kStartTimeout + state_->timeout : kStartTimeout);
}

void Operation::begin(const std::string& request, std::chrono::milliseconds timeout) {
  if (request.size() > exec::kMaxRequest) {
    throw BadInput{"the code, arguments and variables take more than ", format_size(exec::kMaxRequest), "; use a file"};
  }
  state_->requested = Clock::now();
  state_->deadline = state_->requested + timeout;
  session_->add(state_);
  session_->send(exec::pack({state_->request, state_->id, request}));
  pass_turn(false);
}

Operation::~Operation() {
  try {
    if (state_->id != 0) detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its deadline will end it.
  }
}

// A file's source may be slow, which is not the guest's fault.
void Operation::pass_turn(bool to_guest) {
  if (state_->request != exec::Type::kWriteFile) return;
  const auto held = session_->lock();
  session_->set_deadline(*state_, to_guest ? Clock::now() + kReplyTimeout : Clock::time_point::max());
}

bool Operation::write(std::string_view input) {
  while (!input.empty()) {
    pass_turn(true);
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
  pass_turn(false);
  return true;
}

void Operation::close_input() {
  auto held = session_->lock();
  if (std::exchange(state_->input_closed, true)) return;
  held.unlock();
  state_->changed.notify_all();
  pass_turn(true);
  send(exec::InputEnd{});
}

void Operation::detach() {
  auto held = session_->lock();
  if (state_->outcome || std::exchange(state_->detaching, true)) return;
  state_->input_closed = true;
  session_->set_deadline(*state_, Clock::now() + kReplyTimeout);
  held.unlock();
  send(exec::Detach{});
}

void Operation::send(exec::Type type, std::string_view payload) {
  auto held = session_->lock();
  if (state_->outcome) return;
  held.unlock();
  session_->send(exec::pack({type, state_->id, payload}));
}

std::optional<int> Operation::await_start() {
  auto held = session_->lock();
  state_->awaits_start = true;
  state_->changed.wait(held, [this] { return state_->outcome || state_->started; });
  return state_->started ? std::optional{state_->pid} : std::nullopt;
}

bool Operation::falls_silent(Clock::duration time) {
  auto held = session_->lock();
  return !state_->changed.wait_for(held, time, [this] { return state_->outcome || !state_->output.empty(); });
}

std::optional<Piece> Operation::read() {
  auto held = session_->lock();
  state_->changed.wait(held, [this] { return state_->outcome || !state_->output.empty(); });
  if (state_->output.empty()) return std::nullopt;
  auto piece = std::move(state_->output.front());
  state_->output.pop_front();
  state_->output_consumed += exec::output_cost(piece.data.size());
  if (!state_->outcome && state_->output_consumed >= exec::kCreditStep) {
    const auto amount = std::exchange(state_->output_consumed, 0);
    state_->output_charged -= amount;
    // A transfer may take as long as it moves.
    if (state_->is_transfer()) state_->deadline = Clock::now() + kReplyTimeout;
    held.unlock();
    session_->send(exec::pack(state_->id, exec::OutputCredit{static_cast<std::uint32_t>(amount)}));
  }
  return piece;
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
  if (state_->error == ENOSYS) {
    throw GuestError{ENOSYS, concat(what, ", which an earlier release has saved; start a new one")};
  }
  if (state_->error != 0) throw GuestError{state_->error, std::string{what}};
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
