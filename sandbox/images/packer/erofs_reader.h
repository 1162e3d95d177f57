#pragma once

#include "sandbox/images/packer/tree.h"

namespace thaw::images {

// Adds the files of a stored image, whose contents stay where they are. Extended attributes are left out.
// Throws BadInput.
void add_erofs(Tree& tree, int image);

}  // namespace thaw::images
