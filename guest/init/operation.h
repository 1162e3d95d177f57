#pragma once

#include <sys/types.h>

#include <string_view>
#include <utility>

#include "guest/init/poller.h"
#include "guest/protocol.h"

namespace thaw::init {

// An operation's way back to the host.
class Replies {
 public:
  Replies(ByteQueue& outgoing, std::uint32_t operation) : outgoing_{outgoing}, operation_{operation} {}

  void send(const auto& message) { outgoing_.push(exec::pack(operation_, message)); }

  void send_data(exec::Type type, std::string_view data) {
    outgoing_.push(encode(exec::Header{static_cast<std::uint32_t>(data.size()), operation_, type}));
    outgoing_.push(data);
  }

  void input_consumed(std::size_t size) {
    unreturned_ += size;
    if (unreturned_ < exec::kCreditStep) return;
    send(exec::InputCredit{static_cast<std::uint32_t>(std::exchange(unreturned_, 0))});
  }

 private:
  ByteQueue& outgoing_;
  std::uint32_t operation_;
  std::size_t unreturned_ = 0;
};

// What the host has asked for and is not over yet. A constructor that throws std::system_error ends it with that errno.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  virtual void on_input(std::string_view data) = 0;
  virtual void on_input_end() = 0;
  virtual void on_output_credit(std::uint32_t /*amount*/) {}
  virtual void on_signal(int /*number*/) {}
  virtual void on_child_exit(pid_t /*pid*/, int /*status*/) {}

  virtual void watch(Poller& /*poller*/) {}
  virtual bool finished() const = 0;
};

}  // namespace thaw::init
