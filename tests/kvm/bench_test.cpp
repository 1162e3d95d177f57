#include <nlohmann/json.hpp>

#include "tests/kvm/support.h"
#include "vmm/protocol.h"

// That the benchmark runs and adds up. Its figures are not for tests to judge.
namespace thaw::test {
namespace {

TEST(Bench, ItsScenariosRunAndTheirPhasesAddUp) {
  const TempFolder folder;
  Argv argv{"env",          "THAW_HOME=" + suite_home(), built("bin/thaw-bench"), "--json", "--runs=1", "--svg",
            folder / "plot"};
  if (soak(0, 1) == 0) {
    argv.emplace_back("--memory=128M");
    for (const char* name : {"whole-command", "whole-python", "restore-exec", "boot-exec", "live-exec", "pool-exec",
                             "fork-exec", "restore-cold-cache", "snapshot", "block", "serve-exec"}) {
      argv.insert(argv.end(), {"--scenario", name});
    }
  }
  const auto ran = run_program(argv);
  ASSERT_EQ(ran.code, 0) << ran.err;
  const auto rows = nlohmann::json::parse(ran.out)["results"];
  EXPECT_GE(rows.size(), 9U);
  for (const auto& row : rows) {
    const double whole = row["p50_ms"];
    EXPECT_GT(whole, 0) << row;
    if (!row.contains("phases_ms")) continue;
    double sum = 0;
    for (const auto& [phase, ms] : row["phases_ms"].items()) sum += ms.get<double>();
    EXPECT_GT(sum, 0) << row;
    EXPECT_LE(sum, whole + 0.01) << row;
    const auto& name = row["scenario"];
    const bool has_another_owner = name == "fork-exec" || name == "resume-exec" || name == "serve-exec";
    EXPECT_TRUE(has_another_owner || row.at("page_faults") > 0) << row;
  }
  EXPECT_THAT(read_file(folder / "plot", 1 << 20), HasSubstr("restore-exec"));
}

TEST(Bench, EveryTechniqueCanBeSwitchedOff) {
  std::vector<Tuning> tunings{{.memory = Tuning::Memory::kLazy}, {.memory = Tuning::Memory::kEager}};
  for (const auto& technique : monitor::kTechniques) tunings.push_back({.without = {std::string{technique.name}}});
  for (const auto& tuning : tunings) {
    auto options = test_options();
    options.tuning = tuning;
    EXPECT_EQ(Sandbox{options}.run({.argv = {"echo", "same"}}).out.data, "same\n");
  }
}

}  // namespace
}  // namespace thaw::test
