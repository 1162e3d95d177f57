#pragma once

#include "sandbox/images/packer/tree.h"

namespace thaw::images {

// Lays the changes of a build's step over the tree. They are a guest's word. Throws RequestError.
void add_step(Tree& tree, int file);

}  // namespace thaw::images
