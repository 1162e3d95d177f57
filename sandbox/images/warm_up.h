#pragma once

#include "sandbox/exec/init_client.h"
#include "thaw/image.h"

namespace thaw::images {

// Starts the image's warm-up command, if it has one, and leaves it in the background once it is ready.
// Throws, with the end of its output, if it fails or takes more than five minutes.
void start_warm_up(InitClient& init, const ImageSettings& settings);

}  // namespace thaw::images
