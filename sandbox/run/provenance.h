#pragma once

#include <string>
#include <vector>

#include "sandbox/run/inputs.h"

namespace thaw {

// All that decides a run's result.
struct Recipe {
  SandboxOptions sandbox;
  std::string image;  // Its digest.
  Command command;    // With its defaults.
  std::vector<Input> inputs;
  std::string input_digest;          // Of standard input.
  std::map<std::string, bool> jail;  // No part of the request.
};

Provenance provenance_of(const Recipe& recipe);
std::map<std::string, bool> jail_of(const Sandbox& sandbox);

}  // namespace thaw
