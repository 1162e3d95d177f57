#include <future>

#include "base/units.h"
#include "tests/kvm/support.h"
#include "thaw/pool.h"

namespace thaw::test {
namespace {

using namespace std::chrono_literals;

Argv thaw_batch() {
  return {"env", "THAW_HOME=" + suite_home(), built("bin/thaw"), "batch", "--memory=128M", "--jobs", "2", "--env",
          "A=1"};
}

TEST(Batch, AnswersComeInOrderFromFreshSandboxes) {
  const auto ran = run_program(thaw_batch(), R"({"id": "slow", "command": "sleep 1; ls; touch mine; echo $A"}
{"id": 2, "frob": true}
{"id": 3, "lang": "bash", "code": "ls; cat f -; touch mine", "files": {"f": "file "}, "stdin": "typed"}
{"id": 4, "command": ["sleep", "100"], "timeout": 0.2})");
  EXPECT_EQ(ran.code, 0) << ran.err;
  EXPECT_THAT(ran.out, ::testing::MatchesRegex(R"(."id":"slow",.*"stdout":"1\\n".*
."id":2,"status":"invalid_request".*
."id":3,.*"stdout":"f\\nfile typed".*"path":"mine".*
."id":4,"status":"timeout".*)"));
}

TEST(Batch, ACallerCanWaitForEachAnswer) {
  Program batch{thaw_batch()};
  for (const std::string id : {"1", "2"}) {
    batch.type(R"({"command": ["true"], "id": )" + id + "}\n");
    ASSERT_TRUE(batch.await_output(R"({"id":)" + id + R"(,"status":"exited")"));
  }
  EXPECT_EQ(batch.finish().code, 0);
}

TEST(Pool, RefillsAndGivesEachTakerItsOwnDefaults) {
  auto options = test_options();
  options.defaults.env["A"] = "pool's";
  Pool pool{options, {.size = 1, .memory_bytes = 2 * kGiB}};
  ASSERT_TRUE(eventually([&] { return pool.ready() == 1; }));
  EXPECT_EQ(pool.take()->run(shell("touch used; echo $A")).out.data, "pool's\n");
  ASSERT_TRUE(eventually([&] { return pool.ready() == 1; }));
  EXPECT_EQ(pool.take(test_options())->run(shell("ls; echo $A")).out.data, "\n");
}

TEST(Pool, ATakerWaitsForRoomAndALeaseOutlivesThePool) {
  std::optional<Lease> kept;
  {
    Pool pool{test_options(), {.size = 2, .memory_bytes = 200 * kMiB}};
    kept = pool.take();
    auto second = std::async(std::launch::async, [&] { return pool.take(); });
    EXPECT_EQ(second.wait_for(300ms), std::future_status::timeout);
    kept.reset();
    kept = second.get();
  }
  EXPECT_EQ((*kept)->run({.argv = {"true"}}).exit_code, 0);
}

}  // namespace
}  // namespace thaw::test
