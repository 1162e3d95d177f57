#pragma once

#include <chrono>
#include <cstdint>

#include "thaw/request.h"

namespace thaw::mcp {

// What the operator has set. No argument of a tool changes it.
struct Policy {
  Request setup;                        // How a fresh sandbox is made, and the files that it starts with.
  std::chrono::milliseconds timeout{};  // The most that a call may ask for.
  std::uint64_t text_bytes = 0;         // Of each stream, of a cell's values, and of a file at a time.
  std::uint64_t image_bytes = 0;
  std::uint32_t forks = 0;  // At once.
};

}  // namespace thaw::mcp
