#pragma once

#include "base/environment.h"
#include "base/text.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "thaw/sandbox.h"

namespace thaw::test {

// One for the whole suite, so that templates are built once. Under tests/with-home, they last from run to run.
inline const std::string& suite_home() {
  static const TempFolder temporary;
  static const auto home = find_variable("THAW_TEST_HOME").value_or(temporary.path());
  return home;
}

inline bool is_emulated() { return find_variable("THAW_EMULATED_CLOCK").has_value(); }

// The default size, whose template has pandas and Node in it, and whose files are in memory.
inline SandboxOptions roomy_options() { return {.locations = {.prefix = built(""), .home = suite_home()}}; }

// A template that is quick to build, with a scratch disk.
inline SandboxOptions test_options() {
  auto options = roomy_options();
  options.memory_bytes = 128 << 20;
  return options;
}

inline Command shell(const std::string& script) { return {.argv = {"bash", "-c", script}}; }
inline Command sh(const std::string& script) { return {.argv = {"sh", "-c", script}}; }

// With the memory of `test_options`, unless the words choose it.
inline Argv thaw_run(const Argv& words, const std::string& home = suite_home()) {
  Argv argv{"env", "THAW_HOME=" + home, "HOST_ONLY=1", built("bin/thaw"), "run"};
  const auto sets_memory = [](const std::string& word) {
    return word.starts_with("--memory") || word.starts_with("--from");
  };
  if (std::ranges::none_of(words, sets_memory)) argv.emplace_back("--memory=128M");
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
template <SandboxOptions (*kOptions)() = test_options>
class SharedSandbox : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { shared() = std::make_unique<Sandbox>(kOptions()); }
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

}  // namespace thaw::test
