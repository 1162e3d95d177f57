#include "apps/serve/running_sandbox.h"

namespace thaw::serve {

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
