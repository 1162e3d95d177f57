#include "sandbox/network/proxy/ledger.h"

#include "base/units.h"

namespace thaw::net {

Ledger::Entry::Entry(Ledger& ledger, const std::string& host, std::uint16_t port)
    : ledger_{ledger}, line_{std::make_shared<Line>(Connection{.host = host, .port = port})} {
  const std::lock_guard held{ledger.mutex_};
  if (ledger.bytes_ >= ledger.byte_limit_) {
    excess_ = ledger.spent_message();
  } else if (ledger.open_ >= ledger.connection_limit_) {
    excess_ = concat("the sandbox has ", ledger.open_, " connections open; --connection-limit allows more");
  } else {
    ++ledger.open_;
  }
  ledger.lines_.push_back(line_);
  if (ledger.lines_.size() <= kMaxListed) return;
  ledger.last_dropped_ = std::max(ledger.last_dropped_, std::min(ledger.lines_.front()->closed, Clock::now()));
  ledger.lines_.pop_front();
}

Ledger::Entry::~Entry() {
  const std::lock_guard held{ledger_.mutex_};
  line_->closed = Clock::now();
  if (!excess_) --ledger_.open_;
}

void Ledger::Entry::note(bool allowed, std::string address, std::string problem) {
  const std::lock_guard held{ledger_.mutex_};
  line_->connection.allowed = allowed;
  line_->connection.address = std::move(address);
  line_->connection.problem = std::move(problem);
}

bool Ledger::Entry::count(std::size_t sent, std::size_t received) {
  const std::lock_guard held{ledger_.mutex_};
  ledger_.bytes_ += sent + received;
  if (ledger_.bytes_ > ledger_.byte_limit_) {
    line_->connection.problem = ledger_.spent_message();
    return false;
  }
  line_->connection.sent_bytes += sent;
  line_->connection.received_bytes += received;
  return true;
}

std::string Ledger::spent_message() const {
  return concat("the sandbox has used up its ", format_size(byte_limit_), " of traffic; --byte-limit allows more");
}

void Ledger::note_visit() {
  const std::lock_guard held{mutex_};
  last_visit_ = Clock::now();
}

Traffic Ledger::traffic_since(Clock::time_point time) {
  const std::lock_guard held{mutex_};
  Traffic traffic{.truncated = last_dropped_ >= time, .last_visit = last_visit_};
  for (const auto& line : lines_) {
    if (line->closed >= time) traffic.connections.push_back(line->connection);
  }
  return traffic;
}

}  // namespace thaw::net
