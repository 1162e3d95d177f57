#pragma once

#include <cstdlib>
#include <string>

#include "base/text.h"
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

// A template that is quick to build, with a scratch disk.
inline SandboxOptions small_options() {
  auto options = test_options();
  options.memory_bytes = 128 << 20;
  return options;
}

inline Command shell(const std::string& script) { return {.argv = {"bash", "-c", script}}; }
inline Command sh(const std::string& script) { return {.argv = {"sh", "-c", script}}; }

inline Argv thaw_run(const Argv& words, const std::string& home = suite_home()) {
  Argv argv{"env", "THAW_HOME=" + home, "HOST_ONLY=1", built("bin/thaw"), "run"};
  argv.insert(argv.end(), words.begin(), words.end());
  return argv;
}

inline Command python(const std::string& source) { return {.code = Code{source}}; }

inline std::string output_in(Sandbox& sandbox, const Command& command, std::string_view input = {}) {
  const auto result = sandbox.run(command, input);
  EXPECT_EQ(result.shell_code(), 0) << result.json();
  return result.out.data;
}

// One sandbox for a suite, which each test must leave usable.
class SharedSandbox : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { shared() = std::make_unique<Sandbox>(test_options()); }
  static void TearDownTestSuite() { shared().reset(); }
  static Sandbox& sandbox() { return *shared(); }

  static std::string output_of(const Command& command, std::string_view input = {}) {
    return output_in(sandbox(), command, input);
  }

 private:
  static std::unique_ptr<Sandbox>& shared() {
    static std::unique_ptr<Sandbox> instance;
    return instance;
  }
};

// `scripts/test --all` runs the soaks at full length.
inline int soak(int smoke, int full) {
  return std::getenv("THAW_SOAK") == nullptr ? smoke : full;  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace thaw::test
