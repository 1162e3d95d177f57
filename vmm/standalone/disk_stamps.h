#pragma once

#include <span>

#include "base/draft.h"
#include "vmm/board.h"
#include "vmm/options.h"

// A snapshot does not hold its disks, and its guest has their contents in its caches. The file `disks` in its folder
// tells whether a restore is given the same ones, without reading them whole: it has a checksum of samples from each,
// which a copy shares, and the time of the very file's last change.
namespace thaw {

// Flushes the disks too.
void write_disk_stamps(const Draft& snapshot, std::span<const DiskFile> disks);

// Throws RequestError. The number, kinds and sizes of the disks are left to the monitor.
void check_disk_stamps(const MonitorOptions& options, std::span<const DiskFile> disks);

}  // namespace thaw
