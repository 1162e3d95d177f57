#pragma once

#include <optional>
#include <string>

#include "thaw/image.h"

// An image is one file: an EROFS file system, and then a trailer that the guest never reads. So one digest covers both,
// and whatever holds on to the file has the settings too.
//
// The trailer is whole blocks: zeros, the settings as a JSON object, their 64-bit XXH3 checksum and 32-bit length, a
// 32-bit format version, and "thawimag". A reader ignores keys that it does not know; one that may not be ignored
// needs a new version.
namespace thaw::images {

constexpr std::string_view kDefaultName = "default";

// Both throw RequestError for settings that no command could be given.
void check_warm_up(const WarmUp& warm_up);
std::string trailer_for(const ImageSettings& settings);

// None if the file has no trailer. Throws RequestError for a damaged or a newer one.
std::optional<ImageSettings> read_settings(int image);

// Of an image that was opened under this name. The default one has none, and is not read.
ImageSettings settings_of(const std::string& name, int image);

}  // namespace thaw::images
