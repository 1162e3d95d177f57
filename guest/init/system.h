#pragma once

#include "guest/protocol.h"

namespace thaw::init {

// Moves into the image, under a writable overlay, and sets up what programs expect of a Linux system.
void set_up_system();

void preload(const exec::Preload& request);

// Gives the guest the host's time, and random numbers that no other clone has.
void wake(const exec::Wake& request);

}  // namespace thaw::init
