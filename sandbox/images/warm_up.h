#pragma once

#include "sandbox/exec/init_client.h"
#include "thaw/image.h"

namespace thaw::images {

// As a container engine would run it: with the image's user, working folder and variables, and room for a compiler.
Command command_of_image(InitClient& init, const ImageSettings& settings, std::vector<std::string> argv);

// Starts the image's warm-up command, if it has one, and leaves it in the background once it is ready.
// Throws, with the end of its output, if it fails or takes more than five minutes.
void start_warm_up(InitClient& init, const ImageSettings& settings);

}  // namespace thaw::images
