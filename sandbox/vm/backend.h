#pragma once

#include <array>
#include <memory>
#include <shared_mutex>

#include "sandbox/model/manifest.h"
#include "sandbox/network/gateway.h"
#include "sandbox/vm/vm.h"

namespace thaw {

// All that a sandbox can go on from. `memory`, `image` and `mounts` are shared with others, and never written.
struct Snapshot {
  struct Part {
    const char* name;
    UniqueFd Snapshot::* file;
  };
  static const std::array<Part, 6> kParts;

  UniqueFd manifest, state, changes, memory, image;
  UniqueFd working_set;  // Optional, and so the last.
  std::vector<UniqueFd> mounts;
};

// Where a Sandbox's machine is: in a monitor of our own, or in a keeper's.
class Backend {
 public:
  using MakeFile = std::function<UniqueFd(const char* name)>;

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual InitClient& init() = 0;
  virtual const std::vector<Phase>& phases() const = 0;
  virtual const jail::Gaps& jail_gaps() const = 0;

  // As it began. Only its network changes.
  const Manifest& manifest() const { return manifest_; }
  // The image and the mounts, and unless the guest has booted, the memory and working set that it was restored from.
  const Snapshot& base() const { return base_; }

  // Empty files for what is this sandbox's own, and its base for the rest.
  Snapshot new_snapshot(const Manifest& manifest, const MakeFile& make) const;
  virtual void capture(const Snapshot& blank) = 0;

  virtual void join_to_init(int socket) = 0;
  virtual Network network() = 0;
  virtual void set_network(const Network& network) = 0;
  virtual net::Traffic traffic_since(Clock::time_point time) = 0;

 protected:
  Backend() = default;
  int memory_to_write(const Snapshot& blank) const { return base_.memory ? -1 : blank.memory.get(); }

  Manifest manifest_;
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

  InitClient& init() override { return vm_->init(); }
  const std::vector<Phase>& phases() const override { return vm_->phases(); }
  const jail::Gaps& jail_gaps() const override { return vm_->monitor().jail_gaps(); }
  void capture(const Snapshot& blank) override { capture(blank, {}); }

  void join_to_init(int socket) override { vm_->connect(socket); }
  Network network() override;
  void set_network(const Network& network) override;
  net::Traffic traffic_since(Clock::time_point time) override;

  // Calls `then` before the guest goes on.
  void capture(const Snapshot& blank, const std::function<void()>& then);
  Vm& vm() { return *vm_; }

 private:
  void resume_from(const SandboxOptions& options, const Snapshot& snapshot, Clock::time_point requested);
  void prepare(VmSpec& spec, const SandboxOptions& options);
  void attach_mounts_and_network(VmSpec& spec, std::size_t mounted);

  std::unique_ptr<Vm> vm_;
  std::shared_mutex network_mutex_;
  Network network_;
  std::unique_ptr<net::Gateway> gateway_;  // If the network needs one.
};

// In files without a name, for copies that start at once.
Snapshot snapshot_for_fork(Backend& backend, const Manifest& manifest);

}  // namespace thaw
