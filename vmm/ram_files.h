#pragma once

#include "vmm/ram.h"

// Writes the guest's RAM to a snapshot's files, which are empty. Nothing else may write to the RAM meanwhile.
namespace thaw {

// A flat copy, with holes for pages of zeros. Returns the file's extents.
PageRuns save_whole(const Ram& ram, int memory_file);

// Packs the pages that may differ from the memory file that `ram` was restored from, and returns which they are.
// Throws RequestError if it was not restored.
PageRuns save_changes(const Ram& ram, int changes_file);

}  // namespace thaw
