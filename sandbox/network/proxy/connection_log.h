#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "sandbox/model/proxy_messages.h"

namespace thaw::net {

// Counts and lists a sandbox's connections. Any thread may use it.
class ConnectionLog {
  struct Line {
    Connection connection;
    int guest = -1;  // Its socket, until all that it sends has been passed on.
    Clock::time_point opened = Clock::now(), closed = Clock::time_point::max();
  };

 public:
  // An outgoing connection, for as long as it is open.
  class Entry {
   public:
    Entry(ConnectionLog& log, int guest, const std::string& host, std::uint16_t port);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    // Why the limits leave no room for it, if so.
    const std::optional<std::string>& excess() const { return excess_; }
    void note(bool allowed, std::string address, std::string problem);
    void note_all_sent();
    void unlist();  // For what has turned out to be no connection.
    // Returns false, and notes why, if the sandbox has used up its bytes.
    bool count(std::size_t sent, std::size_t received);

   private:
    ConnectionLog& log_;
    std::shared_ptr<Line> line_;
    std::optional<std::string> excess_;
  };

  explicit ConnectionLog(const Network& network)
      : connection_limit_{network.connection_limit}, byte_limit_{network.byte_limit} {}

  void note_incoming();
  Traffic traffic_since(Clock::time_point time);

 private:
  std::string spent_message() const;

  const std::uint32_t connection_limit_;
  const std::uint64_t byte_limit_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Line>> lines_;
  Clock::time_point last_dropped_ = Clock::time_point::min(), last_incoming_;
  std::uint32_t open_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace thaw::net
