#pragma once

#include <cstdint>

#include "sandbox/guest.h"

namespace thaw {

// Part of each template's key. Raise it when a change to the builder or the monitor should retire those on disk.
constexpr std::uint32_t kTemplateRecipe = 3;

// Long enough for a guest to finish what its kernel has put off, which every clone would otherwise do.
constexpr std::chrono::milliseconds kSettleTime{300};

// Readies a booted guest for its snapshot.
void warm_up(InitClient& init);

// Boots a guest, warms it up, and saves it to three empty files, with the pages that a clone's command touches.
void build_template(const GuestSpec& spec, const SnapshotFiles& files);

}  // namespace thaw
