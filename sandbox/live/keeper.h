#pragma once

#include <list>

#include "sandbox/live/protocol.h"
#include "sandbox/store/snapshot_store.h"

namespace thaw::keeper {

// Owns one live sandbox, and ends it when it expires. Clients get connections of their own to its init, so no
// command's data passes through here.
class Keeper {
 public:
  // Returns when the sandbox runs.
  Keeper(const Start& start, std::vector<UniqueFd> files, UniqueFd listener);

  // Returns when the sandbox is gone, and every client knows.
  void run();

 private:
  struct Client {
    UniqueFd socket;
    bool attached = false, asked_to_end = false;
  };

  void wait();
  void serve(Client& client);
  void carry_out(Client& client, Request::Type type, std::vector<UniqueFd> files);
  void describe(int socket) const;
  void pause();
  void remove(std::string why);
  Manifest current_manifest() const;
  Clock::time_point expires() const;

  std::string id_;
  SnapshotStore store_;
  UniqueFd listener_;
  std::string marker_;
  Manifest manifest_;
  std::unique_ptr<LocalBackend> backend_;
  Clock::time_point started_, last_used_;
  std::list<Client> clients_;
  std::optional<std::string> stop_reason_;
  std::string console_;
};

void reply(int socket, Reply message, std::span<const int> fds = {});

}  // namespace thaw::keeper
