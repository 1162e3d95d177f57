#include "thaw/process.h"

#include <csignal>

#include "sandbox/exec/execution.h"

namespace thaw {

Process::Process(std::unique_ptr<Execution> execution) : execution_{std::move(execution)} {}
Process::Process(Process&&) noexcept = default;
Process& Process::operator=(Process&&) noexcept = default;
Process::~Process() = default;

bool Process::write(std::string_view input) { return execution_->operation().write(input); }
void Process::close_input() { execution_->operation().close_input(); }
void Process::resize(TerminalSize size) { execution_->operation().send(exec::Resize{size.rows, size.columns}); }

void Process::signal(int number) {
  if (number <= 0 || number >= NSIG) throw BadInput{"there is no signal ", number};
  execution_->operation().send(exec::Signal{number});
}

void Process::stop() { execution_->stop(); }

std::optional<Output> Process::read() { return execution_->read(); }
Outcome Process::wait() { return execution_->wait(); }
int Process::pid() { return execution_->pid(); }
int Process::detach() { return execution_->detach(); }

Result Process::stream(const OutputHandler& handler) {
  while (const auto output = read()) {
    if (handler) handler(*output);
  }
  return {wait(),
          {.truncated = execution_->was_truncated(Output::Stream::kStdout)},
          {.truncated = execution_->was_truncated(Output::Stream::kStderr)}};
}

Result Process::collect(const OutputHandler& handler) {
  const auto limit = execution_->command().output_limit.value_or(kDefaultOutputLimit);
  Captured out, err;
  auto result = stream([&](const Output& output) {
    auto& captured = output.stream == Output::Stream::kStdout ? out : err;
    const auto room = limit - captured.data.size();
    captured.data.append(output.data, 0, room);
    captured.truncated = captured.truncated || output.data.size() > room;
    if (handler) handler(output);
  });
  result.out = {std::move(out.data), out.truncated || result.out.truncated};
  result.err = {std::move(err.data), err.truncated || result.err.truncated};
  return result;
}

}  // namespace thaw
