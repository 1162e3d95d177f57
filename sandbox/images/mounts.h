#pragma once

#include "sandbox/vm/vm.h"

// A mount is a host folder, packed as a file system and shown in a slot of the spare disk. So the guest reaches no
// file of the host's, and sees no later change.
namespace thaw {

// Throws BadInput. The first few may be a saved sandbox's, whose folders need not be there any more.
void check_mounts(const std::vector<Mount>& mounts, const UserAndDir& place, std::size_t packed = 0);

// Adds a file to `spec` for each of the mounts that it lacks, and gives those their digests and whole paths.
void pack_mounts(VmSpec& spec, SandboxOptions& options);

void mount_in_guest(InitClient& init, const SandboxOptions& options, std::size_t slot, std::uint64_t size);

}  // namespace thaw
