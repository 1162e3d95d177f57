#pragma once

#include <array>
#include <memory>

#include "sandbox/guest.h"
#include "sandbox/manifest.h"

namespace thaw {

// All that a sandbox can go on from. `memory` and `image` are shared with its template, and never written.
struct Likeness {
  struct Part {
    const char* name;
    UniqueFd Likeness::* file;
  };
  static const std::array<Part, 6> kParts;

  UniqueFd manifest, state, changes, memory, image;
  UniqueFd working_set;  // Optional, and so the last.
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

  const Manifest& manifest() const { return manifest_; }
  // The image, and unless the guest has booted, the memory and working set that it was restored from.
  const Likeness& base() const { return base_; }

  // Empty files for what is this sandbox's own, and its base for the rest.
  Likeness blank_likeness(const Manifest& manifest, const MakeFile& make) const;
  virtual void capture(const Likeness& blank) = 0;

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

  InitClient& init() override { return guest_->init(); }
  const std::vector<Phase>& phases() const override { return guest_->phases(); }
  const jail::Gaps& jail_gaps() const override { return guest_->monitor().jail_gaps(); }
  void capture(const Likeness& blank) override { capture(blank, {}); }

  // Calls `then` before the guest goes on.
  void capture(const Likeness& blank, const std::function<void()>& then);
  Guest& guest() { return *guest_; }

 private:
  void go_on_from(const SandboxOptions& options, const Likeness& likeness, Clock::time_point requested);
  void keep_base(GuestSpec& spec);

  std::unique_ptr<Guest> guest_;
};

// In files without a name, for copies that start at once.
Likeness capture_briefly(Backend& backend, const Manifest& manifest);

}  // namespace thaw
