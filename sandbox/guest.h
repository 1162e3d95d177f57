#pragma once

#include <atomic>
#include <memory>

#include "base/kvm_host.h"
#include "sandbox/installation.h"
#include "sandbox/monitor.h"
#include "sandbox/operation.h"

namespace thaw {

// All that a guest is made from, checked and opened. Throws BadInput.
struct GuestSpec {
  explicit GuestSpec(const SandboxOptions& options);

  std::uint32_t cpus;
  std::uint64_t memory_bytes;
  Installation installation;
  Asset image, kernel, initrd;
  std::string monitor;
  HostCpu cpu;
  UniqueFd kvm;
};

struct SnapshotFiles {
  UniqueFd state, memory;
  UniqueFd working_set;  // Optional.
};

// A monitor, and a session with the init inside it. The guest has its own entropy and the right time.
class Guest {
 public:
  // Boots. `requested` is when the caller's wait began.
  Guest(const GuestSpec& spec, Clock::time_point requested);
  // Restores. Throws BadInput if the monitor refuses the snapshot.
  Guest(const GuestSpec& spec, const SnapshotFiles& snapshot, Clock::time_point requested);
  Guest(const Guest&) = delete;
  Guest& operator=(const Guest&) = delete;
  ~Guest() { session_->close(); }

  Process start(const Command& command);
  void write_file(const std::string& path, std::string_view contents, std::uint32_t mode);

  // No operation may be under way.
  void snapshot(const SnapshotFiles& files);
  void record_working_set(int file) { monitor_.record_working_set(file); }

 private:
  std::shared_ptr<Session> open_session(std::shared_ptr<OperationState> hello);
  void wake();

  Monitor monitor_;
  std::shared_ptr<Session> session_;
  Clock::duration start_up_{};
  std::atomic<bool> used_ = false;
};

}  // namespace thaw
