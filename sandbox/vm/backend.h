#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "sandbox/network/gateway.h"
#include "sandbox/vm/vm.h"

// What stands behind a Sandbox's handles: a VM with its mounts and its network.
//
//   Sandbox, Sandbox... --> Backend --> LocalBackend --> Vm, in this process
//                                   \-> KeeperBackend --> thaw-keeper --> LocalBackend --> Vm
//
// A LocalBackend's Vm can be replaced while its handles and its ports stay. So nobody keeps a reference into a Vm: each
// call asks for the client of the moment. What was under way in the old one fails, as at any VM's end.
//
// Any thread may use a backend. Lock order: `transition_`, `network_mutex_`, `mutex_`. The gateway's thread takes only
// the last, which is never held across a wait.
namespace thaw {

class Backend {
 public:
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::shared_ptr<InitClient> init() = 0;
  virtual void join_to_init(int socket) = 0;
  virtual void set_network(const Network& network) = 0;
  virtual net::Traffic traffic_since(Clock::time_point time) = 0;
  virtual void close() = 0;

  // Writes `state` and `changes`, and `memory` if the guest has booted.
  virtual void capture(const Snapshot& files) = 0;

  const std::string& id() const { return id_; }
  const std::vector<Phase>& phases() const { return phases_; }  // Of its first start.
  const jail::Gaps& jail_gaps() const { return jail_gaps_; }
  Network network() const;
  Manifest manifest() const;
  std::string image_digest() const;

  // The image and the mounts, and unless the guest has booted, the memory and working set that it was restored from.
  Snapshot base() const;

  // Its base, with empty files for what `capture` writes.
  Snapshot new_snapshot(Manifest manifest, const SnapshotStore::MakeFile& make) const;

  // In files without a name, for copies that start at once.
  Snapshot snapshot_for_fork(const Manifest& manifest);

 protected:
  Backend() = default;

  std::string id_;
  std::vector<Phase> phases_;
  jail::Gaps jail_gaps_;

  mutable std::shared_mutex network_mutex_;
  Network network_;

  mutable std::mutex mutex_;
  Snapshot base_;
};

class LocalBackend final : public Backend {
 public:
  // From a template, a boot or a saved sandbox.
  explicit LocalBackend(const SandboxOptions& options);
  // Of `options`, the shape does not count, and the defaults go in front of the snapshot's.
  LocalBackend(const SandboxOptions& options, const Snapshot& snapshot);
  // Boots an image that need not be stored, and leaves its warm-up out.
  LocalBackend(const SandboxOptions& options, Asset image);
  ~LocalBackend() override;

  std::shared_ptr<InitClient> init() override { return vm()->init().shared_from_this(); }
  void join_to_init(int socket) override { vm()->connect(socket); }
  void set_network(const Network& network) override;
  net::Traffic traffic_since(Clock::time_point time) override;
  void close() override;
  void capture(const Snapshot& files) override { capture(files, {}); }

  // Calls `then` before the guest goes on.
  void capture(const Snapshot& files, const std::function<void()>& then);

  // Goes back to a snapshot of this sandbox, in a new Vm. If that cannot start, the old one goes on.
  void replace_vm(const Snapshot& snapshot);

  std::shared_ptr<Vm> vm() const;

 private:
  void start(VmSpec& spec, const SandboxOptions& options, const std::function<std::unique_ptr<Vm>()>& make);
  void resume_from(const SandboxOptions& options, const Snapshot& snapshot, Clock::time_point requested);
  void attach_mounts_and_network(VmSpec& spec, std::size_t mounted);

  std::mutex transition_;                  // Held for a capture, and for a replacement.
  std::shared_ptr<Vm> vm_;                 // Under `mutex_`.
  std::unique_ptr<net::Gateway> gateway_;  // Under `network_mutex_`, if the network needs one.
};

// What can be checked without the host. Throws RequestError.
void check_options(const SandboxOptions& options);

// How the refusal of a stored sandbox begins.
std::string cannot_resume(const std::string& name);

}  // namespace thaw
