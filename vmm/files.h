#pragma once

#include "vmm/board.h"
#include "vmm/options.h"

namespace thaw {

// The files that the options name, but for KVM and the control socket. Throws RequestError, naming the option.
struct MonitorFiles {
  explicit MonitorFiles(const MonitorOptions& options);

  UniqueFd kernel, initrd, scratch_image;
  UniqueFd state, memory, changes, working_set;
  std::vector<DiskFile> disks;
  std::vector<UniqueFd> spare_files;
  UniqueFd channel, console, dialer;
};

const char* option_for(DiskKind kind);

// A path, or `fd:N`. No name gives no file. Throws RequestError, naming `option`.
UniqueFd open_named(std::string_view option, const std::string& name, int flags);

}  // namespace thaw
