#pragma once

#include <functional>
#include <string>
#include <vector>

#include "bench/results.h"
#include "bench/system.h"

namespace thaw::bench {

struct Variant {
  std::string name;
  SandboxOptions options;
  std::function<Sample(System&, const SandboxOptions&)> measure;
};

struct Scenario {
  std::string name, summary;
  unsigned runs = 0;  // By default.
  std::vector<Variant> variants;
  bool has_peers = true;
  bool needs_disk = false;  // It means nothing where snapshots are kept in memory.
};

// `command` is what a guest runs, wherever a scenario has no command of its own.
std::vector<Scenario> all_scenarios(const SandboxOptions& options, const std::vector<std::string>& command);

}  // namespace thaw::bench
