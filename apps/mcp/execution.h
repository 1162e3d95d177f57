#pragma once

#include <stop_token>

#include "apps/mcp/answer.h"
#include "apps/mcp/policy.h"

namespace thaw::mcp {

// Runs a cell or a command to its end. A stop request interrupts a cell, and kills a command.
Answer execute(Sandbox& sandbox, Command command, const Policy& policy, const std::stop_token& stop);

}  // namespace thaw::mcp
