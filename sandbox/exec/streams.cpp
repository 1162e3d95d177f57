#include "guest/protocol/files.h"
#include "sandbox/exec/guest_files.h"

namespace thaw {

Upload::Upload(std::unique_ptr<Operation> operation, std::string failure)
    : operation_{std::move(operation)}, failure_{std::move(failure)} {}
Upload::Upload(Upload&&) noexcept = default;
Upload& Upload::operator=(Upload&&) noexcept = default;
Upload::~Upload() = default;

void Upload::write(std::string_view data) {
  if (operation_->write(data)) return;
  finish();
  throw BadInput{failure_, ": it has been finished"};
}

void Upload::finish() {
  operation_->close_input();
  operation_->finish(failure_);
}

Watch::Watch(std::unique_ptr<Operation> operation, std::string failure)
    : operation_{std::move(operation)}, failure_{std::move(failure)} {
  next();
}
Watch::Watch(Watch&&) noexcept = default;
Watch& Watch::operator=(Watch&&) noexcept = default;
Watch::~Watch() = default;

std::optional<FileEvent> Watch::next() {
  if (received_.empty()) {
    auto piece = operation_->read();
    if (!piece && operation_->state().error != ECANCELED) operation_->finish(failure_);
    if (!piece) return std::nullopt;
    received_ = std::move(piece->data);
  }
  std::string_view rest = received_;
  auto [kind, path] = take_record<exec::FileEvent>(rest, failure_);
  received_.erase(0, received_.size() - rest.size());
  if (kind > exec::FileEvent::Kind::kAttributes) throw GuestError{EPROTO, failure_};
  return FileEvent{static_cast<FileEvent::Kind>(kind), std::move(path)};
}

void Watch::stop() { operation_->detach(); }

}  // namespace thaw
