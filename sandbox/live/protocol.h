#pragma once

#include <string>

#include "base/socket.h"
#include "sandbox/vm/backend.h"

// What libthaw and `thaw-keeper` say to each other, over SOCK_SEQPACKET sockets. Both are the same user's, and trust
// each other. Each request gets one final reply. A keeper that ends tells every client why, with a failure,
// and with a file of the console's last lines, which is empty unless the guest has failed.
namespace thaw::keeper {

constexpr std::uint32_t kVersion = 1;

// The first message, on the socket that the keeper was started with.
struct Start {
  enum class From : std::uint8_t {
    kOptions = 0,   // Comes with a manifest.
    kSnapshot = 1,  // Comes with its parts.
    kPause = 2,
  };
  std::string id;
  From from = From::kOptions;
  SandboxOptions options;  // What a manifest lacks.

  void fields(auto& codec) {
    codec(id, from, options.locations.prefix, options.locations.home, options.from, options.cold, options.workload,
          options.tuning.memory, options.tuning.without, options.require_jail, options.upstream);
  }
};

struct Request {
  enum class Type : std::uint8_t {
    kDescribe = 0,  // The reply has the manifest.
    kAttach = 1,    // Comes with a stream socket for the init. The reply has the manifest, the backend's base,
                    // and as its message the jail's gaps, encoded.
    kCapture = 2,   // Comes with the files `state`, `changes` and `memory` of a blank snapshot.
    kWasHeld = 3,
    kPause = 4,
    kKill = 5,  // Ends the VM, and leaves the last pause on disk.
    kRemove = 6,
    kConnect = 7,     // Comes with a stream socket for the init.
    kSetNetwork = 8,  // Comes with a file that has the Network. The reply has the manifest.
    kTraffic = 9,     // Comes with a file that has a time. The reply has a file with the Traffic since then.
  };
  std::uint32_t version = kVersion;
  Type type = Type::kDescribe;
  void fields(auto& codec) { codec(version, type); }
};

struct Reply {
  enum class Type : std::uint8_t { kYes = 0, kNo = 1, kProgress = 2, kFailed = 3, kEnded = 4 };
  Type type = Type::kYes;
  std::string message;
  void fields(auto& codec) { codec(type, message); }
};

constexpr const char* kPaused = "the sandbox was paused";
constexpr const char* kNotRunning = "the sandbox is not running";

// The keeper's listening socket. Whoever holds the name holds the sandbox.
std::string socket_name(const std::string& home, const std::string& id);

// Holds an empty file for each keeper, and for some that have been killed.
std::string running_folder(const Installation& installation);

// The parts that it has, in their order, and then its mounts; and back, which takes the manifest to tell them apart.
std::vector<int> fds_of(const Snapshot& snapshot);
Snapshot snapshot_of(std::vector<UniqueFd> fds, std::initializer_list<UniqueFd Snapshot::*> members);

}  // namespace thaw::keeper
