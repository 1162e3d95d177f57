#pragma once

#include "tests/fuzz/input.h"

// The parts of the `protocol` target.
namespace thaw::fuzz {

unsigned messages(Input& in);
unsigned session(Input& in);
unsigned reports(Input& in);

}  // namespace thaw::fuzz
