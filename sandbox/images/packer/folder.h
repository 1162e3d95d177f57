#pragma once

#include "base/unique_fd.h"
#include "sandbox/images/packer/progress.h"
#include "sandbox/images/packer/tree.h"

// Reading a folder of the host's, which may be hostile too. No link is followed, and no pipe or device opened.
namespace thaw::images {

// Other file systems that are mounted in it, such as a chroot's /proc, come as empty folders. So does `left_out`.
void add_folder(Tree& tree, int folder, std::pair<dev_t, ino_t> left_out, Progress& progress);

// None if it is not there. Throws BadInput unless it is a regular file, and all on its way are folders.
UniqueFd open_beneath(int folder, std::string_view path);

}  // namespace thaw::images
