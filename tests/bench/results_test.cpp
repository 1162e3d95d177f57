#include "bench/results.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

bench::Report sample_report() {
  const std::vector<bench::Sample> samples{{3, {{"vm_exits", 30}}, {{"exec", 1}}},
                                           {1, {{"vm_exits", 10}}, {{"exec", 3}}},
                                           {2, {{"vm_exits", 20}}, {{"exec", 2.5}}}};
  return {.clock = "instruction", .rows = {bench::summarise({"thaw", "restore-other", "a <b> & c"}, samples)}};
}

TEST(BenchResults, APercentileIsAMeasuredValue) {
  std::vector<double> values(100);
  std::iota(values.rbegin(), values.rend(), 1);
  EXPECT_EQ(bench::percentile(values, 0.5), 50);
  EXPECT_EQ(bench::percentile(values, 0.99), 99);
  EXPECT_EQ(bench::percentile({4, 7}, 0.99), 7);
}

TEST(BenchResults, JsonHasTheContractsFields) {
  const auto json = nlohmann::json::parse(as_json(sample_report()));
  EXPECT_EQ(json["clock"], "instruction");
  EXPECT_EQ(json["results"][0], nlohmann::json::parse(R"({"system": "thaw", "scenario": "restore-other",
      "variant": "a <b> & c", "runs": 3, "p50_ms": 2, "p99_ms": 3, "vm_exits": 20, "phases_ms": {"exec": 2.5}})"));
}

TEST(BenchResults, TableAndPlotNameTheirClock) {
  EXPECT_THAT(as_table(sample_report()), HasSubstr("a model"));
  EXPECT_THAT(as_svg(sample_report()), HasSubstr("a model"));
  EXPECT_THAT(as_svg(sample_report()), HasSubstr("a &lt;b&gt; &amp; c"));
}

}  // namespace
}  // namespace thaw::test
