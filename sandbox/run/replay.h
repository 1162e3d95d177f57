#pragma once

#include <vector>

#include "thaw/record.h"

namespace thaw {

// In all but the metrics, which never repeat.
std::vector<Difference> differences(const Result& recorded, const Result& replayed);

}  // namespace thaw
