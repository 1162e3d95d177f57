#pragma once

#include "base/unique_fd.h"
#include "sandbox/images/pack_request.h"
#include "sandbox/images/packer/progress.h"
#include "sandbox/images/packer/tree.h"

// Reading a folder of the host's, which may be hostile too. No link is followed, and no pipe or device opened.
namespace thaw::images {

// The request's `left_out` comes as an empty folder. So do other file systems that are mounted in it: for an import
// all, and for a mount those like /proc.
void add_folder(Tree& tree, int folder, const PackRequest& request, Progress& progress);

// None if it is not there. Throws RequestError unless it is a regular file, and all on its way are folders.
UniqueFd open_beneath(int folder, std::string_view path);

}  // namespace thaw::images
