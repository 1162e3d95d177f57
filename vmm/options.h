#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/unique_fd.h"
#include "base/units.h"
#include "devices/storage.h"
#include "vmm/techniques.h"

namespace thaw {

// The command line of `thaw-vmm`. Each file is a path, or `fd:N` for a descriptor that the monitor inherits.
struct MonitorOptions {
  struct Disk {
    std::string file;
    DiskKind kind = DiskKind::kWritable;
  };

  bool help = false;

  std::string kernel, initrd, scratch_image;
  std::string command_line = "console=ttyS0 reboot=t panic=-1";
  std::uint32_t cpus = 1;
  std::uint64_t memory_bytes = 512 * kMiB;

  std::string state, memory_file, changes, working_set;

  Techniques techniques;

  std::vector<Disk> disks;
  bool console = true;
  std::string vsock, snapshot_folder;

  std::string kvm, control, channel;
  std::uint32_t channel_port = 0;
};

extern const std::string_view kMonitorUsage;

// Throws BadInput.
MonitorOptions parse_monitor_options(std::span<char*> arguments);

// Throws BadInput, naming `option`.
UniqueFd open_named(std::string_view option, const std::string& name, int flags);

}  // namespace thaw
