#pragma once

#include <cstdlib>
#include <string>

#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "thaw/sandbox.h"

namespace thaw::test {

// One for the whole suite, so that templates are built once, and by the code under test.
inline const std::string& suite_home() {
  static const TempFolder home;
  return home.path();
}

inline SandboxOptions test_options() { return {.locations = {.prefix = built(""), .home = suite_home()}}; }

inline Command shell(const std::string& script) { return {.argv = {"bash", "-c", script}}; }

inline Argv thaw_run(const Argv& words, const std::string& home = suite_home()) {
  Argv argv{"env", "THAW_HOME=" + home, "HOST_ONLY=1", built("bin/thaw"), "run"};
  argv.insert(argv.end(), words.begin(), words.end());
  return argv;
}

// `scripts/test --all` runs the soaks at full length.
inline int soak(int smoke, int full) {
  return std::getenv("THAW_SOAK") == nullptr ? smoke : full;  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace thaw::test
