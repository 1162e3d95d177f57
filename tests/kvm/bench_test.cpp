#include <fcntl.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/jail/jailed_process.h"
#include "tests/kvm/support.h"

// That the benchmark runs and adds up. counts_test.cpp judges its counts, and no test its times.
namespace thaw::test {
namespace {

// Of no names, every scenario runs. Returns those that have results.
std::set<std::string> scenarios_run(const std::set<std::string>& names, const char* memory) {
  const TempFolder folder;
  Argv argv{"env",
            "THAW_HOME=" + suite_home(),
            built("bin/thaw-bench"),
            "--json",
            "--runs=1",
            "--memory",
            memory,
            "--svg",
            folder / "plot"};
  for (const auto& name : names) argv.insert(argv.end(), {"--scenario", name});
  const auto ran = run_program(argv);
  EXPECT_EQ(ran.code, 0) << ran.err;
  const auto rows = nlohmann::json::parse(ran.out)["results"];
  std::set<std::string> found;
  for (const auto& row : rows) {
    const double whole = row["p50_ms"];
    EXPECT_GT(whole, 0) << row;
    found.insert(row.at("scenario").get<std::string>());
    if (is_emulated()) {  // Elsewhere, counting takes root.
      EXPECT_TRUE(row.at("vm_exits") > 0 || row["scenario"] == "snapshot") << row;
      EXPECT_GE(row.at("metal_ms"), whole) << row;
      EXPECT_GE(row.at("nested_ms"), row.at("metal_ms")) << row;
    }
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
  return found;
}

TEST(Bench, ItsScenariosRunAndTheirPhasesAddUp) {
  std::set<std::string> names{"whole-command", "whole-python", "restore-exec", "boot-exec", "live-exec",
                              "pool-exec",     "fork-exec",    "snapshot",     "block",     "serve-exec"};
  if (!jail::lies_in_memory(open_file(suite_home(), O_RDONLY).get())) names.insert("restore-cold-cache");
  EXPECT_EQ(scenarios_run(names, "128M"), names);
}

TEST(Bench, SlowEveryScenarioRuns) {
  EXPECT_THAT(scenarios_run({}, "512M"), ::testing::IsSupersetOf({"whole-pandas", "pause", "vsock", "techniques"}));
}

}  // namespace
}  // namespace thaw::test
