#pragma once

#include <mutex>

#include "sandbox/live/protocol.h"

// libthaw's side of sandbox/live/protocol.h. A keeper's failure is thrown.
namespace thaw::keeper {

// Returns false if that sandbox has a keeper already.
bool launch(const Installation& installation, Start start, std::span<const int> fds);

// A connection to a keeper. Any thread may use it.
class Client {
 public:
  struct Answer {
    Reply::Type type = Reply::Type::kEnded;  // Also if the keeper is not there.
    std::string message;
    std::vector<UniqueFd> fds;
  };

  Client(const Installation& installation, const std::string& id);

  Answer ask(Request::Type type, std::span<const int> fds = {});
  // Why the sandbox has ended.
  monitor::Stopped stop_reason();

 private:
  std::mutex mutex_;
  UniqueFd socket_;
  std::optional<monitor::Stopped> stop_reason_;
};

// None if the sandbox is not running.
std::unique_ptr<Backend> attach(const Installation& installation, const std::string& id);

}  // namespace thaw::keeper
