#pragma once

#include <string>
#include <vector>

#include "thaw/sandbox.h"

namespace thaw {

struct Finding {
  enum class Verdict { kGood, kWarning, kBlocking };
  Verdict verdict = Verdict::kGood;
  std::string subject;
  std::string detail;  // Unless all is well, with the remedy.
};

// Whether this host can run sandboxes, and what protects it. If nothing blocks, that includes running one.
std::vector<Finding> examine_host(const SandboxOptions& options = {});

}  // namespace thaw
