#pragma once

#include <map>
#include <memory>

#include "guest/init/berth.h"
#include "guest/init/operation.h"

namespace thaw::init {

// One connection from the host, and its operations, which end with it.
class Connection {
 public:
  Connection(UniqueFd socket, Berths& berths);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Sends what the last round produced, and registers for the next.
  void watch(Poller& poller);
  void on_child_exit(pid_t pid, int status);
  bool was_used() const { return was_used_; }
  bool closed() const { return !socket_; }

 private:
  void receive();
  void flush();
  void dispatch(const exec::Frame& frame);
  void begin(const exec::Frame& frame);

  UniqueFd socket_;
  Berths& berths_;
  bool was_used_ = false;
  ByteQueue incoming_, outgoing_;
  std::map<std::uint32_t, std::unique_ptr<Operation>> operations_;
};

}  // namespace thaw::init
