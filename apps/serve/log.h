#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "base/timeline.h"

namespace thaw::serve {

using Moment = std::chrono::sys_time<std::chrono::milliseconds>;

inline Moment wall_clock() { return Moment{unix_time()}; }

// RFC 3339. A moment outside the years 1 to 9999, as a guest's file may have, is shown as the nearest inside.
std::string format_moment(Moment moment);
std::optional<Moment> parse_moment(const std::string& text);

// One line of JSON on standard error. No key, token, path, code or variable belongs in it.
void log_event(std::string_view event, const Json& details = Json::object());

// A whole id opens the sandbox's public ports, so the log has only its start.
inline std::string short_id(const std::string& id) { return id.substr(0, 8); }

}  // namespace thaw::serve
