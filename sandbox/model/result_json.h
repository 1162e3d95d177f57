#pragma once

#include "base/json.h"
#include "thaw/network.h"
#include "thaw/result.h"

namespace thaw {

Json ports_to_json(const std::vector<PublishedPort>& ports);
Json result_to_json(const Result& result);
Result result_from_json(const Json& json);  // Throws RequestError or Json::exception.

}  // namespace thaw
