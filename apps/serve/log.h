#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace thaw::serve {

// One line of JSON on standard error. No key, token, path, code or variable belongs in it.
void log_event(std::string_view event, const Json& details = Json::object());

// A whole id opens the sandbox's public ports, so the log has only its start.
inline std::string short_id(const std::string& id) { return id.substr(0, 8); }

}  // namespace thaw::serve
