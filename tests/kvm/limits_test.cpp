#include <csignal>

#include "base/units.h"
#include "tests/kvm/support.h"

// Each limit ends one command, and the sandbox goes on.
namespace thaw::test {
namespace {

class Limit : public SharedSandbox<roomy_options> {
 protected:
  void TearDown() override { EXPECT_EQ(output_of(python("print('alive')")), "alive\n"); }
};

TEST_F(Limit, CpuTimeCountsEveryProcessAndNoSleep) {
  const auto spun = sandbox().run({.argv = {"sh", "-c", "echo before; (while :; do :; done) & wait"}, .cpu_time = 1s});
  EXPECT_EQ(spun.status, Status::kCpuLimit);
  EXPECT_EQ(spun.shell_code(), 152);
  EXPECT_EQ(spun.out.data, "before\n");
  EXPECT_GE(spun.metrics.cpu_ms, 1000);
  EXPECT_EQ(sandbox().run({.argv = {"sleep", "1.5"}, .cpu_time = 1s}).shell_code(), 0);
}

TEST_F(Limit, AForkPastTheProcessesFails) {
  auto command = python(R"(
import os, time
made = 0
try:
    while os.fork():
        made += 1
    time.sleep(1000)
except BlockingIOError:
    print(made)
)");
  command.processes = 5;
  EXPECT_EQ(output_of(command), "4\n");
}

TEST_F(Limit, AForkBombDoesNotOutliveItsCommand) {
  sandbox().run({.argv = {"bash", "-c", "bomb() { bomb | bomb & }; bomb"}, .processes = 32});
  EXPECT_TRUE(eventually([] { return sandbox().run({.argv = {"pgrep", "-x", "bash"}}).exit_code == 1; }));
}

TEST_F(Limit, CodeThatIsDroppedAtOnceDoesNotRunOn) {
  output_of(python("pass"));  // The next one has to wait for its interpreter.
  sandbox().start(python("import time; time.sleep(1); open('/tmp/ran', 'w')"));
  EXPECT_EQ(output_of(shell("sleep 3; ls /tmp")), "");
}

TEST_F(Limit, AnswersThatAreNotReadEndOnlyTheCaller) {
  const Tool large = [](const ToolCall&) { return '"' + std::string(kMiB, 'x') + '"'; };
  const auto* flood = R"(import os, time; os.write(60, b'{"call": "large"}\n' * 12); time.sleep(50))";
  EXPECT_EQ(sandbox().run({.code = Code{flood}, .tools = {{"large", large}}}).status, Status::kOutOfMemory);
}

TEST_F(Limit, AForbiddenCallEndsTheWholeCommand) {
  const auto result = sandbox().run(shell("echo before; perl -e 'syscall(169, 0, 0, 0)'; echo after"));
  EXPECT_EQ(result.status, Status::kForbiddenSyscall);
  EXPECT_EQ(result.shell_code(), 159);
  EXPECT_EQ(result.out.data, "before\n");
  EXPECT_EQ(sandbox().run(shell("kill -SYS $$")).status, Status::kSignaled);
}

TEST_F(Limit, PoolsOfThreadsAndProcessesRunUntouched) {
  EXPECT_EQ(output_of(python(R"(
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def twice(n): return 2 * n
for pool in ThreadPoolExecutor(2), ProcessPoolExecutor(2):
    print(sum(pool.map(twice, range(4))))
)")),
            "12\n12\n");
  const auto* worker = "new (require('worker_threads').Worker)('console.log(7)', {eval: true})";
  EXPECT_EQ(output_of({.code = Code{worker, Language::kJavaScript}}), "7\n");
}

TEST(Disk, AFullOneFailsTheWriteAndNothingElse) {
  auto options = roomy_options();
  options.disk_bytes = 4 * kMiB;
  Sandbox sandbox{options};
  EXPECT_THAT(sandbox.run(shell("head -c 5M /dev/zero >big")).err.data, HasSubstr("No space left"));
  EXPECT_THAT(error_of([&] { sandbox.write_file("more", std::string(kMiB, 'x')); }), HasSubstr("No space left"));
  EXPECT_EQ(output_in(sandbox, python("import os; print(os.path.getsize('big') >> 20); os.remove('big')")), "3\n");
  EXPECT_EQ(output_in(sandbox, shell("head -c 3M /dev/zero >big && echo fits")), "fits\n");
}

TEST(Disk, MayBeLargerThanMemory) {
  Sandbox sandbox{test_options()};
  auto command = shell("head -c 140M /dev/zero >big && echo end >>big && tail -c 4 big && df -m --output=size .");
  command.timeout = 10min;
  const auto out = output_in(sandbox, command);
  EXPECT_TRUE(out.starts_with("end\n")) << out;
  EXPECT_NEAR(std::stoi(out.substr(out.rfind('\n', out.size() - 2))), 260, 8) << out;
}

TEST(Memory, AHogEndsWhileTheInterpreterBesideItKeepsItsState) {
  Sandbox sandbox{test_options()};
  sandbox.eval("kept = 7; ballast = b'x' * 45_000_000");
  const auto hog = sandbox.run(python("print('before'); kept = [b'x' * 10**7 for _ in range(99)]"));
  EXPECT_EQ(hog.status, Status::kOutOfMemory) << hog.json();
  EXPECT_EQ(hog.out.data, "before\n");
  EXPECT_EQ(sandbox.eval("print(kept)").out.data, "7\n");
  EXPECT_EQ(output_in(sandbox, python("print('cold')")), "cold\n");
}

}  // namespace
}  // namespace thaw::test
