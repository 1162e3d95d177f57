#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/timeline.h"

namespace thaw::serve {

using Moment = std::chrono::sys_time<std::chrono::milliseconds>;

inline Moment wall_clock() { return Moment{unix_time()}; }

// RFC 3339. A moment outside the years 1 to 9999, as a guest's file may have, is shown as the nearest inside.
std::string format_moment(Moment moment);
std::optional<Moment> parse_moment(const std::string& text);

}  // namespace thaw::serve
