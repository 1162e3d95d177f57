#include "sandbox/network/proxy/connection_log.h"

#include <poll.h>

#include "base/units.h"

namespace thaw::net {

ConnectionLog::Entry::Entry(ConnectionLog& log, int guest, const std::string& host, std::uint16_t port)
    : log_{log}, line_{std::make_shared<Line>(Connection{.host = host, .port = port}, guest)} {
  const std::lock_guard held{log.mutex_};
  if (log.bytes_ >= log.byte_limit_) {
    excess_ = log.spent_message();
  } else if (log.open_ >= log.connection_limit_) {
    excess_ = concat("the sandbox has ", log.open_, " connections open; `connection_limit` allows more");
  } else {
    ++log.open_;
  }
  log.lines_.push_back(line_);
  if (log.lines_.size() <= kMaxListed) return;
  log.last_dropped_ = std::max(log.last_dropped_, std::min(log.lines_.front()->closed, Clock::now()));
  log.lines_.pop_front();
}

ConnectionLog::Entry::~Entry() {
  const std::lock_guard held{log_.mutex_};
  line_->closed = Clock::now();
  line_->guest = -1;
  if (!excess_) --log_.open_;
}

void ConnectionLog::Entry::note(bool allowed, std::string address, std::string problem) {
  const std::lock_guard held{log_.mutex_};
  line_->connection.allowed = allowed;
  line_->connection.address = std::move(address);
  line_->connection.problem = std::move(problem);
}

void ConnectionLog::Entry::note_all_sent() {
  const std::lock_guard held{log_.mutex_};
  line_->guest = -1;
}

void ConnectionLog::Entry::unlist() {
  const std::lock_guard held{log_.mutex_};
  std::erase(log_.lines_, line_);
}

bool ConnectionLog::Entry::count(std::size_t sent, std::size_t received) {
  const std::lock_guard held{log_.mutex_};
  log_.bytes_ += sent + received;
  if (log_.bytes_ > log_.byte_limit_) {
    line_->connection.problem = log_.spent_message();
    return false;
  }
  line_->connection.sent_bytes += sent;
  line_->connection.received_bytes += received;
  return true;
}

std::string ConnectionLog::spent_message() const {
  return concat("the sandbox has used up its ", format_size(byte_limit_), " of traffic; `byte_limit` allows more");
}

void ConnectionLog::note_incoming() {
  const std::lock_guard held{mutex_};
  last_incoming_ = Clock::now();
}

Traffic ConnectionLog::traffic_since(Clock::time_point time) {
  const std::lock_guard held{mutex_};
  Traffic traffic{.truncated = last_dropped_ >= time, .last_incoming = last_incoming_};
  for (const auto& line : lines_) {
    if (line->closed >= time) traffic.connections.push_back(line->connection);
    pollfd end{.fd = line->guest, .events = POLLRDHUP, .revents = 0};
    if (line->guest >= 0 && line->opened >= time && ::poll(&end, 1, 0) > 0) traffic.has_unsent = true;
  }
  return traffic;
}

}  // namespace thaw::net
