#pragma once

#include "apps/mcp/sandboxes.h"

namespace thaw::mcp {

// Speaks MCP, a JSON-RPC message a line, until the input ends and the calls under way have been answered.
void serve(Policy policy, int input, int output);

}  // namespace thaw::mcp
