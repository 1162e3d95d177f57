#include "sandbox/operation_state.h"

#include <algorithm>
#include <csignal>
#include <utility>

namespace thaw {
namespace {

using Type = exec::Type;

// The time that a guest has, after a command's timeout, to kill it and say so.
constexpr std::chrono::seconds kGrace{5};
constexpr std::chrono::milliseconds kNoticeablyLate{50};

// The window, what a last read of each pipe may overdraw, and what both hold at the exit; with room for their costs.
constexpr std::size_t kMaxCharged = exec::kOutputWindow + 4 * exec::kMaxData + 2 * exec::kMaxDrain + 64 * 1024UL;

Outcome outcome_of(const exec::Exited& exited) {
  using Reason = exec::Exited::Reason;
  Outcome outcome;
  switch (exited.reason) {
    case Reason::kExit: outcome.status = Status::kExited; break;
    case Reason::kSignal: outcome.status = Status::kSignaled; break;
    case Reason::kTimeout: outcome.status = Status::kTimeout; break;
    case Reason::kOutOfMemory: outcome.status = Status::kOutOfMemory; break;
    default: throw BadInput{"an unknown reason for an exit"};
  }
  if (exited.reason != Reason::kExit && (exited.number == 0 || exited.number >= NSIG)) throw BadInput{"no such signal"};
  (exited.reason == Reason::kExit ? outcome.exit_code : outcome.signal) = exited.number;
  outcome.metrics = {.wall_ms = static_cast<double>(exited.wall_us) / 1000,
                     .cpu_ms = static_cast<double>(exited.cpu_us) / 1000,
                     .max_memory_bytes = exited.max_memory_bytes};
  return outcome;
}

std::vector<Phase> phases_of(const exec::Exited& exited, Clock::time_point requested, const GuestClock& guest_clock) {
  const auto now = Clock::now();
  if (!guest_clock) return {{"command", requested, now}};
  const auto begun = std::clamp(guest_clock(exited.begun_tsc), requested, now);
  const auto ended = std::clamp(guest_clock(exited.ended_tsc), begun, now);
  return {{"init ready", requested, begun}, {"exec", begun, ended}, {"reply", ended, now}};
}

void require(bool condition) {
  if (!condition) throw BadInput{"a frame out of turn"};
}

}  // namespace

void OperationState::accept(const exec::Frame& frame, const GuestClock& guest_clock) {
  switch (frame.type) {
    case Type::kHello:
      require(request == Type::kHello);
      if (const auto version = decode<exec::Hello>(frame.payload).version; version != exec::kVersion) {
        throw BadInput{"the init speaks version ", version, " instead of ", exec::kVersion};
      }
      outcome = Outcome{.status = Status::kExited};
      break;
    case Type::kStarted:
      require(request == Type::kExec && !started);
      started = Clock::now();
      deadline = *started + timeout + kGrace;
      break;
    case Type::kStdout:
    case Type::kStderr:
      require(started.has_value());
      output_charged += exec::output_cost(frame.payload.size());
      if (output_charged > kMaxCharged) throw BadInput{"output beyond its credit"};
      output.push_back({frame.type == Type::kStdout ? Output::Stream::kStdout : Output::Stream::kStderr,
                        std::string{frame.payload}});
      break;
    case Type::kInputCredit: {
      const auto amount = decode<exec::InputCredit>(frame.payload).amount;
      input_credit += amount;
      if (amount < exec::kCreditStep || input_credit > exec::kInputWindow) throw BadInput{"false credit for input"};
      if (request != Type::kExec) deadline = Clock::now() + timeout;  // A transfer may take as long as it moves.
      break;
    }
    case Type::kInputClosed: input_closed = true; break;
    case Type::kExited: {
      require(started.has_value());
      const auto exited = decode<exec::Exited>(frame.payload);
      outcome = outcome_of(exited);
      outcome->phases = phases_of(exited, requested, guest_clock);
      const auto forked = guest_clock ? outcome->phases.front().end : started.value_or(requested);
      outcome->metrics.start_ms = to_ms(start_up + (forked - requested));
      break;
    }
    case Type::kDone:
      require(!started && request != Type::kHello);
      error = decode<exec::Done>(frame.payload).error;
      outcome = Outcome{.status = Status::kExited};
      if (request != Type::kExec) break;
      // As a shell reports a failed fork.
      outcome->exit_code = 126;
      output.push_back(
          {Output::Stream::kStderr, concat("thaw: cannot start the command: ", describe_errno(error), '\n')});
      break;
    default: throw BadInput{"an unknown frame"};
  }
}

// If we come late ourselves, this process was stopped, and the guest's answer may be waiting unread.
void OperationState::check_deadline() {
  const auto now = Clock::now();
  if (now - kNoticeablyLate > deadline && !std::exchange(excused, true)) deadline = now + kGrace;
  overdue = deadline <= now;
}

void OperationState::fail(const std::string& reason, const std::string& console) {
  const auto now = Clock::now(), begun = started.value_or(now);
  outcome = Outcome{.status = overdue && started ? Status::kTimeout : Status::kVmFailure,
                    .failure = reason,
                    .console = console,
                    .metrics = {.start_ms = to_ms(start_up + (begun - requested)), .wall_ms = to_ms(now - begun)}};
}

}  // namespace thaw
