#pragma once

#include "base/kvm_host.h"
#include "sandbox/init_client.h"
#include "sandbox/installation.h"
#include "sandbox/monitor.h"

namespace thaw {

constexpr std::string_view kKernelArguments =
    "console=ttyS0 quiet reboot=t panic=-1"  // The console only ever carries a failure.
    " tsc=nowatchdog"    // A restore sets the TSC and kvmclock in turn, which the watchdog would take for a fault.
    " noreplace-smp"     // Patching the kernel for a single CPU would write to most of its code.
    " swiotlb=noforce";  // No device needs bounce buffers, which take 64 MiB of a large guest.

// All that a guest is made from, checked and opened. Throws BadInput.
struct GuestSpec {
  explicit GuestSpec(const SandboxOptions& options);

  std::uint32_t cpus;
  std::uint64_t memory_bytes;
  Tuning tuning;
  Installation installation;
  Asset image, kernel, initrd;
  std::string monitor;
  HostCpu cpu;
  UniqueFd kvm;
};

struct SnapshotFiles {
  UniqueFd state, memory;
  UniqueFd working_set;  // Without one, the clone is a probe, to record one from.
};

// A monitor, and a client of the init inside it. The guest has its own entropy and the right time.
class Guest {
 public:
  // Boots. `requested` is when the caller's wait began.
  Guest(const GuestSpec& spec, Clock::time_point requested);
  // Restores. Throws BadInput if the monitor refuses the snapshot.
  Guest(const GuestSpec& spec, const SnapshotFiles& snapshot, Clock::time_point requested);

  InitClient& init() { return init_; }
  Monitor& monitor() { return monitor_; }
  const std::vector<Phase>& phases() const { return phases_; }

 private:
  Guest(const GuestSpec& spec, std::vector<Argument> arguments, InitClient::Connection connection,
        Clock::time_point requested);

  Clock::time_point spawned_ = Clock::now();
  Monitor monitor_;
  InitClient init_;
  std::vector<Phase> phases_;
};

}  // namespace thaw
