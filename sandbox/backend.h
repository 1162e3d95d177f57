#pragma once

#include <array>
#include <memory>
#include <shared_mutex>

#include "sandbox/guest.h"
#include "sandbox/manifest.h"
#include "sandbox/network/gateway.h"

namespace thaw {

// All that a sandbox can go on from. `memory`, `image` and `mounts` are shared with others, and never written.
struct Likeness {
  struct Part {
    const char* name;
    UniqueFd Likeness::* file;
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
  const Likeness& base() const { return base_; }

  // Empty files for what is this sandbox's own, and its base for the rest.
  Likeness blank_likeness(const Manifest& manifest, const MakeFile& make) const;
  virtual void capture(const Likeness& blank) = 0;

  virtual void join_to_init(int socket) = 0;
  virtual Network network() = 0;
  virtual void set_network(const Network& network) = 0;
  virtual net::Traffic traffic_since(Clock::time_point time) = 0;

 protected:
  Backend() = default;
  int memory_to_write(const Likeness& blank) const { return base_.memory ? -1 : blank.memory.get(); }

  Manifest manifest_;
  Likeness base_;
};

class OwnBackend final : public Backend {
 public:
  // From a template, a boot or a saved sandbox.
  explicit OwnBackend(const SandboxOptions& options);
  // Of `options`, the shape does not count, and the defaults go in front of the likeness's.
  OwnBackend(const SandboxOptions& options, const Likeness& likeness);
  // Boots an image that need not be stored, and leaves its warm-up out.
  OwnBackend(const SandboxOptions& options, Asset image);
  ~OwnBackend() override;

  InitClient& init() override { return guest_->init(); }
  const std::vector<Phase>& phases() const override { return guest_->phases(); }
  const jail::Gaps& jail_gaps() const override { return guest_->monitor().jail_gaps(); }
  void capture(const Likeness& blank) override { capture(blank, {}); }

  void join_to_init(int socket) override { guest_->connect(socket); }
  Network network() override;
  void set_network(const Network& network) override;
  net::Traffic traffic_since(Clock::time_point time) override;

  // Calls `then` before the guest goes on.
  void capture(const Likeness& blank, const std::function<void()>& then);
  Guest& guest() { return *guest_; }

 private:
  void go_on_from(const SandboxOptions& options, const Likeness& likeness, Clock::time_point requested);
  void prepare(GuestSpec& spec, const SandboxOptions& options);
  void furnish(GuestSpec& spec, std::size_t mounted);

  std::unique_ptr<Guest> guest_;
  std::shared_mutex network_mutex_;
  Network network_;
  std::unique_ptr<net::Gateway> gateway_;  // If the network needs one.
};

// In files without a name, for copies that start at once.
Likeness capture_briefly(Backend& backend, const Manifest& manifest);

}  // namespace thaw
