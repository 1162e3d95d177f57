#include "sandbox/exec/operation_state.h"

#include <algorithm>
#include <csignal>
#include <utility>

namespace thaw {
namespace {

using Type = exec::Type;

constexpr std::chrono::milliseconds kNoticeablyLate{50};

// The window, what a last read of each stream may overdraw, and what all hold at the exit; with room for their costs.
constexpr std::size_t kMaxCharged = exec::kOutputWindow + 8 * exec::kMaxData + 3 * exec::kMaxDrain;

Outcome outcome_of(const exec::Exited& exited) {
  using Reason = exec::Exited::Reason;
  Outcome outcome;
  switch (exited.reason) {
    case Reason::kExit: outcome.status = Status::kExited; break;
    case Reason::kSignal: outcome.status = Status::kSignaled; break;
    case Reason::kTimeout: outcome.status = Status::kTimeout; break;
    case Reason::kOutOfMemory: outcome.status = Status::kOutOfMemory; break;
    case Reason::kCpuLimit: outcome.status = Status::kCpuLimit; break;
    case Reason::kForbidden: outcome.status = Status::kForbiddenSyscall; break;
    default: throw BadInput{"an unknown reason for an exit"};
  }
  if (exited.reason != Reason::kExit && (exited.number == 0 || exited.number >= NSIG)) throw BadInput{"no such signal"};
  (exited.reason == Reason::kExit ? outcome.exit_code : outcome.signal) = exited.number;
  outcome.context_lost = exited.context_lost;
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

bool has_output(Type request) {
  constexpr std::array kTalkative{Type::kReadFile, Type::kWalk,    Type::kInspect,
                                  Type::kWatch,    Type::kMeasure, Type::kExport};
  return std::ranges::count(kTalkative, request) != 0;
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
      pid = decode<exec::Started>(frame.payload).pid;
      started = Clock::now();
      if (!detaching) deadline = *started + timeout + kGrace;
      break;
    case Type::kStdout:
    case Type::kStderr:
    case Type::kReport:
      require(started || (frame.type == Type::kStdout && has_output(request)));
      if (request == Type::kWatch && !detaching) deadline = Clock::time_point::max();
      require(!frame.payload.empty());
      output_charged += exec::output_cost(frame.payload.size());
      if (output_charged > kMaxCharged) throw BadInput{"output beyond its credit"};
      output.push_back({frame.type, std::string{frame.payload}});
      break;
    case Type::kInputCredit: {
      const auto amount = decode<exec::InputCredit>(frame.payload).amount;
      input_credit += amount;
      if (amount < exec::kCreditStep || input_credit > exec::kInputWindow) throw BadInput{"false credit for input"};
      break;
    }
    case Type::kInputClosed:
      require(!std::exchange(input_refused, true));
      input_closed = true;
      break;
    case Type::kExited: {
      require(started.has_value());
      const auto exited = decode<exec::Exited>(frame.payload);
      begun_unix_ns = exited.begun_unix_ns;
      outcome = outcome_of(exited);
      outcome->phases = phases_of(exited, requested, guest_clock);
      const auto forked = guest_clock ? outcome->phases.front().end : started.value_or(requested);
      outcome->metrics.start_ms = to_ms(start_up + (forked - requested));
      break;
    }
    case Type::kDone:
      require((!started || detaching) && request != Type::kHello);
      error = decode<exec::Done>(frame.payload).error;
      outcome = Outcome{.status = Status::kExited};
      if (request != Type::kExec || started) break;
      // As a shell reports a failed fork.
      outcome->exit_code = 126;
      output.push_back({Type::kStderr, concat("thaw: cannot start the command: ", describe_errno(error), '\n')});
      break;
    default: throw BadInput{"an unknown frame"};
  }
}

// If we come late ourselves, this process was stopped, and the guest's answer may be waiting unread.
void OperationState::check_deadline() {
  const auto now = Clock::now();
  if (is_transfer() && !output.empty()) deadline = now + kReplyTimeout;  // The reader is slow, not the guest.
  if (now - kNoticeablyLate > deadline && !std::exchange(was_extended, true)) deadline = now + kGrace;
  overdue = deadline <= now;
}

void OperationState::extend_deadline() {
  overdue = false;
  deadline = std::max(deadline, Clock::now() + kGrace);
}

void OperationState::fail(const std::string& reason, const std::string& console) {
  const auto now = Clock::now(), begun = started.value_or(now);
  outcome = Outcome{.status = overdue && started ? Status::kTimeout : Status::kVmFailure,
                    .failure = reason,
                    .console = console,
                    .metrics = {.start_ms = to_ms(start_up + (begun - requested)), .wall_ms = to_ms(now - begun)}};
}

}  // namespace thaw
