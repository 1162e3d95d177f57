#pragma once

#include <string>
#include <vector>

#include "sandbox/runs/inputs.h"

namespace thaw {

// All that decides a run's result.
struct Recipe {
  SandboxOptions sandbox;
  std::string image;  // Its digest.
  Command command;    // With its defaults.
  std::vector<Input> inputs;
  std::string input_digest;  // Of standard input.
};

Provenance provenance_of(const Recipe& recipe);

}  // namespace thaw
