#pragma once

#include "guest/protocol/files.h"

// The requests that are done at once. Each throws std::system_error.
namespace thaw::init {

void carry_out(const exec::Rename& request);
void carry_out(const exec::Give& request);
void carry_out(const exec::Mount& request);

exec::Usage measure();

}  // namespace thaw::init
