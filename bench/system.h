#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/timeline.h"
#include "base/unique_fd.h"
#include "bench/results.h"
#include "sandbox/exec/execution.h"
#include "sandbox/vm/vm.h"

namespace thaw::bench {

// Marks the part of a run that is measured. One that counts also gives the VM exits in that part, of every VM that
// this thread has started since its construction, however indirectly. It reads KVM's tracepoints, which slow each
// exit, so a run is either timed or counted.
class Stopwatch {
 public:
  enum class Mode { kTime, kCount };

  // Throws std::system_error if the tracepoints are closed to this user.
  explicit Stopwatch(Mode mode);

  Clock::time_point start();
  Sample stop() const;

 private:
  struct Counter {
    const char* figure;
    UniqueFd event;
    std::uint64_t at_start = 0;
  };

  std::vector<Counter> counters_;
  Clock::time_point started_;
};

// The monitors under comparison. All run the same kernel, image and init, and are spoken to by the same client.

// A running guest that has been woken. Destroying it kills its monitor, and waits.
class Instance {
 public:
  virtual ~Instance() = default;

  virtual InitClient& init() = 0;
  virtual pid_t pid() = 0;
  virtual std::vector<Phase> phases() = 0;

  // Before a template's snapshot, leaves the guest with as little as possible to do when it is restored.
  virtual void settle() {}

  // Writes `state` and `memory` into an empty folder. The guest is of no use afterwards.
  virtual void snapshot(const std::string& folder) = 0;
};

// Peers read only `cpus` and `memory_bytes` of the options.
class System {
 public:
  enum class Purpose { kRun, kSnapshot };

  virtual ~System() = default;

  virtual std::string name() const = 0;
  virtual std::string version() const = 0;

  virtual std::unique_ptr<Instance> boot(const SandboxOptions& options, Purpose purpose) = 0;

  // Makes the snapshot that `restore` needs, unless it is there, and returns its folder.
  virtual std::string prepare(const SandboxOptions& options);
  // Any thread may call it.
  virtual std::unique_ptr<Instance> restore(const SandboxOptions& options) = 0;

 protected:
  std::string snapshot_folder(const SandboxOptions& options) const;
};

// What one sample is taken of, and with.
struct Trial {
  System& system;
  const SandboxOptions& options;
  Stopwatch& watch;
};

std::unique_ptr<System> make_thaw();
// With or without a jailer.
std::unique_ptr<System> make_firecracker(const std::string& program, const std::string& jailer,
                                         const SandboxOptions& options);
std::unique_ptr<System> make_qemu(const std::string& program, const SandboxOptions& options);

// Throws unless the command exited with 0.
Outcome require_success(Outcome outcome);

}  // namespace thaw::bench
