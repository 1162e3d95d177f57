#pragma once

#include "sandbox/images/packer/stream.h"
#include "sandbox/images/packer/tree.h"

namespace thaw::images {

// A layer has whiteouts. A digest vouches for its length, so it may lack the marker at its end, as some tools' do.
enum class TarKind { kPlain, kLayer };

// Adds a tar stream, compressed or not, and reads it to its end. It pays for every byte after decompression.
void add_tar(Tree& tree, Stream stream, TarKind kind, ByteBudget& budget);

}  // namespace thaw::images
