#include "apps/serve/running_sandbox.h"

#include "http/message.h"

namespace thaw::serve {

BackgroundCommand::Listener::Listener(BackgroundCommand& job, OutputHandler handler) : job_{job} {
  const std::lock_guard lock{job_.output_mutex_};
  entry_ = job_.handlers_.insert(job_.handlers_.end(), std::move(handler));
}

BackgroundCommand::Listener::~Listener() {
  const std::lock_guard lock{job_.output_mutex_};
  job_.handlers_.erase(entry_);
}

BackgroundCommand::BackgroundCommand(Process process, CommandInfo info, bool has_input, bool has_terminal)
    : process_{std::move(process)}, info_{std::move(info)}, has_input_{has_input}, has_terminal_{has_terminal} {
  info_.pid = process_.pid();
}

void BackgroundCommand::write(std::string_view input) {
  if (!has_input_) throw http::Error{412, "the command takes no input; start it with stdin enabled"};
  const std::lock_guard lock{input_mutex_};
  if (!process_.write(input)) throw http::Error{412, "the command's input is closed"};
}

void BackgroundCommand::pump(const std::function<void()>& then) {
  try {
    result_ = process_.stream([this](const Output& output) {
      const std::lock_guard lock{output_mutex_};
      for (const auto& handler : handlers_) handler(output);
    });
  } catch (const std::exception& error) {
    result_.failure = error.what();
  }
  then();
  ended_.raise();
}

Sandbox& RunningSandbox::Guest::sandbox() {
  return std::holds_alternative<Lease>(owner) ? *std::get<Lease>(owner) : std::get<Sandbox>(owner);
}

RunningSandbox::RunningSandbox(std::variant<Lease, Sandbox> guest, Quota::Slot slot)
    : guest_{new Guest{std::move(slot), std::move(guest)}}, options_{guest_->sandbox().options()} {}

Sandbox RunningSandbox::handle(const Command& defaults) const {
  const std::lock_guard lock{mutex_};
  if (!guest_) throw sandbox_gone();
  return guest_->sandbox().with(defaults);
}

void RunningSandbox::end() {
  std::unique_lock lock{mutex_};
  const auto guest = std::move(guest_);
  lock.unlock();
  ended_->raise();
}

bool RunningSandbox::has_ended() const {
  const std::lock_guard lock{mutex_};
  return !guest_;
}

bool RunningSandbox::is_running() const {
  const std::lock_guard lock{mutex_};
  return guest_ && guest_->sandbox().is_running();
}

Quota::Slot RunningSandbox::take_stream() {
  if (auto slot = streams_.take()) return slot;
  throw http::Error{429, "the sandbox has ", kMaxStreams, " commands, watches and connections, which is the limit"};
}

}  // namespace thaw::serve
