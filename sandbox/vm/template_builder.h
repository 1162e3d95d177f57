#pragma once

#include <cstdint>

#include "sandbox/vm/vm.h"

namespace thaw {

// Part of each template's key. Raise it when a change to the builder or the monitor should retire those on disk.
constexpr std::uint32_t kTemplateRecipe = 6;

// Long enough for a guest to finish what its kernel has put off, which every clone would otherwise do.
constexpr std::chrono::milliseconds kSettleTime{300};

// Readies a booted guest for its snapshot. A small one gets less.
void warm_up(InitClient& init, std::uint64_t memory_bytes, const std::optional<ImageSettings>& imported = {});

// Boots a guest, warms it up, and saves it to an empty folder, with the pages that each workload touches in a clone.
void build_template(const VmSpec& spec, const std::string& folder);

// Through one descriptor of the folder, so that a rebuild meanwhile cannot mix two templates' files.
// None if one is missing.
std::optional<SnapshotFiles> open_template(const VmSpec& spec, const std::string& folder, Workload workload);

}  // namespace thaw
