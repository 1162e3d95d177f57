#include "apps/serve/machine.h"

namespace thaw::serve {

Sandbox& Machine::Guest::sandbox() {
  return std::holds_alternative<Lease>(owner) ? *std::get<Lease>(owner) : std::get<Sandbox>(owner);
}

Machine::Machine(std::variant<Lease, Sandbox> guest, Quota::Place place)
    : guest_{new Guest{std::move(place), std::move(guest)}}, options_{guest_->sandbox().options()} {}

Sandbox Machine::handle(const Command& defaults) const {
  const std::lock_guard lock{mutex_};
  if (!guest_) throw sandbox_gone();
  return guest_->sandbox().with(defaults);
}

void Machine::end() {
  std::unique_lock lock{mutex_};
  const auto guest = std::move(guest_);
  lock.unlock();
  ended_->raise();
}

bool Machine::has_ended() const {
  const std::lock_guard lock{mutex_};
  return !guest_;
}

bool Machine::is_running() const {
  const std::lock_guard lock{mutex_};
  return guest_ && guest_->sandbox().is_running();
}

Quota::Place Machine::take_stream() {
  if (auto place = streams_.take()) return place;
  throw HttpError{429, "the sandbox has ", kMaxStreams, " commands, watches and connections, which is the limit"};
}

}  // namespace thaw::serve
