#include "thaw/process.h"

#include <csignal>

#include "sandbox/operation.h"

namespace thaw {

Process::Process(std::unique_ptr<Operation> operation) : operation_{std::move(operation)} {}
Process::Process(Process&&) noexcept = default;

Process& Process::operator=(Process&& other) noexcept {
  Process replaced{std::move(other)};
  std::swap(operation_, replaced.operation_);
  return *this;
}

Process::~Process() {
  try {
    if (operation_) operation_->signal(SIGKILL);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its timeout will end it.
  }
}

bool Process::write(std::string_view input) { return operation_->write(input); }
void Process::close_input() { operation_->close_input(); }

void Process::signal(int number) {
  if (number <= 0 || number >= NSIG) throw BadInput{"there is no signal ", number};
  operation_->signal(number);
}

std::optional<Output> Process::read() { return operation_->read(); }

Outcome Process::wait() {
  auto outcome = operation_->wait();
  outcome.failure = describe_failure(outcome);
  return outcome;
}

Result Process::collect(std::uint64_t limit) {
  Result result;
  while (const auto output = read()) {
    auto& captured = output->stream == Output::Stream::kStdout ? result.out : result.err;
    const auto room = limit - captured.data.size();
    captured.data.append(output->data, 0, room);
    captured.truncated = captured.truncated || output->data.size() > room;
  }
  static_cast<Outcome&>(result) = wait();
  return result;
}

}  // namespace thaw
