#pragma once

#include <vector>

#include "sandbox/exec/init_client.h"
#include "sandbox/model/command.h"
#include "sandbox/store/installation.h"

// A mount is a host folder, packed as a file system and shown in a slot of the spare disk. So the guest reaches no
// file of the host's, and sees no later change.
//
// Packed folders are a cache, in `mounts`. Each file's name has a hash of the folder's path, the format's version, the
// folder's fingerprint and the file's size and digest. A folder has one at most, which goes after a day without use.
namespace thaw {

// Throws RequestError. The first few may be a saved sandbox's, whose folders need not be there any more.
void check_mounts(const std::vector<Mount>& mounts, const UserAndDir& where, std::size_t packed = 0);

std::string digest_of_pack(const std::string& name);  // Empty if the name has none.

// Takes an absolute path without links.
Asset packed_folder(const Installation& installation, const std::string& folder,
                    const std::function<void(std::string_view)>& progress);

// Adds a file for each of the mounts that has none, and gives those their digests and whole paths.
void pack_mounts(const Installation& installation, SandboxOptions& options, std::vector<UniqueFd>& files);

void mount_in_guest(InitClient& init, const SandboxOptions& options, std::size_t slot, std::uint64_t size);

// Returns the bytes freed.
std::uint64_t remove_packed_folders(const Installation& installation, bool all);

}  // namespace thaw
