#include <filesystem>
#include <future>
#include <set>
#include <thread>

#include "base/units.h"
#include "tests/kvm/support.h"

namespace thaw::test {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

double unix_seconds() {
  return std::chrono::duration<double>{std::chrono::system_clock::now().time_since_epoch()}.count();
}

std::vector<fs::path> templates_in(const TempFolder& home) {
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator{home / "templates"}) {
    if (entry.is_directory()) found.push_back(entry.path());
  }
  return found;
}

TEST(Restore, EachCloneIsFreshAndHasItsOwnEntropy) {
  const auto* script =
      "test ! -e /tmp/mark && : >/tmp/mark && head -c 16 /dev/urandom | base64 && "
      "cat /proc/sys/kernel/random/{uuid,boot_id}";
  std::set<std::string> lines;
  for (int i = 0; i < 3; ++i) {
    std::istringstream out{Sandbox{test_options()}.run(shell(script)).out.data};
    for (std::string line; std::getline(out, line);) lines.insert(line);
  }
  EXPECT_EQ(lines.size(), 9U);
}

TEST(Restore, TheWallClockIsRightAndTheMonotonicOneDoesNotLeap) {
  const auto uptime = [] { return std::stod(Sandbox{test_options()}.run({.argv = {"cat", "/proc/uptime"}}).out.data); };
  const auto first = uptime();
  std::this_thread::sleep_for(3s);
  const auto before = unix_seconds();
  const auto seen = std::stod(Sandbox{test_options()}.run({.argv = {"date", "+%s.%N"}}).out.data);
  EXPECT_GE(seen, before);
  EXPECT_LE(seen, unix_seconds());
  const auto started = unix_seconds(), second = uptime();
  EXPECT_LE(second - first, unix_seconds() - started);
}

TEST(Restore, TimersFireEveryTime) {
  for (int i = 0; i < soak(10, 200); ++i) {
    const auto result = Sandbox{test_options()}.run({.argv = {"sleep", "0.2"}});
    ASSERT_EQ(result.shell_code(), 0) << i << ": " << result.json();
    ASSERT_GE(result.metrics.wall_ms, 200);
  }
}

TEST(Restore, EightSandboxesRunAtOnce) {
  for (int round = 0; round < soak(1, 10); ++round) {
    std::array<std::future<Result>, 8> runs;
    for (auto& run : runs) {
      run =
          std::async(std::launch::async, [] { return Sandbox{test_options()}.run(shell("sleep 0.2; seq 3 | wc -l")); });
    }
    for (auto& run : runs) {
      const auto result = run.get();
      EXPECT_EQ(result.out.data, "3\n") << result.json();
    }
  }
}

TEST(Restore, EveryCpuRunsAndMemoryReachesPastFourGigabytes) {
  auto options = test_options();
  options.cpus = 2;
  options.memory_bytes = 4 * kGiB + 512 * kMiB;
  const auto result = Sandbox{options}.run(shell(
      "nproc; for cpu in 0 1; do taskset -c $cpu sleep 0.1 && echo ok; done; grep 'System RAM' /proc/iomem | wc -l;"
      "awk '/MemTotal/ { print ($2 > 4 * 1024 * 1024) }' /proc/meminfo"));
  EXPECT_EQ(result.out.data, "2\nok\nok\n3\n1\n") << result.json();
}

// One small template serves all of this, since each build takes seconds in the emulated host.
TEST(Templates, AreBuiltOnceAndAgainWhenDamaged) {
  const TempFolder home;
  std::atomic<int> builds = 0;
  const SandboxOptions options{
      .memory_bytes = 96 * kMiB, .locations = {built(""), home.path()}, .progress = [&](auto) { ++builds; }};
  const auto run = [&] { return Sandbox{options}.run({.argv = {"true"}}).shell_code(); };
  auto other = std::async(std::launch::async, run);
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(other.get(), 0);
  EXPECT_EQ(builds, 1);
  const auto folders = templates_in(home);
  ASSERT_EQ(folders.size(), 1U);
  EXPECT_EQ(fs::status(home / "templates").permissions(), fs::perms::owner_all);

  Sandbox survivor{options};
  fs::permissions(folders[0] / "state", fs::perms::owner_write, fs::perm_options::add);
  fs::resize_file(folders[0] / "state", 100);
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(builds, 2);

  const auto hog = survivor.run(shell("echo before; tail /dev/zero"));
  EXPECT_EQ(hog.status, Status::kOutOfMemory) << hog.json();
  EXPECT_EQ(hog.out.data, "before\n");
  EXPECT_EQ(survivor.run(shell("echo alive")).out.data, "alive\n");
}

TEST(Sandbox, NoCommandCanHoldTheInit) {
  Sandbox sandbox{test_options()};
  EXPECT_EQ(sandbox.run({.argv = {std::string(100'000, '\1')}}).exit_code, 126);
  auto stopper = sandbox.start(shell("echo ready; while :; do kill -STOP -1; done"));
  stopper.read();
  // The long search gives the stopper time to catch the child before its exec.
  const Command stopped{.argv = {"absent"}, .env = {{"PATH", std::string(100'000, ':')}}, .timeout = 1s};
  const auto result = sandbox.run(stopped);
  EXPECT_EQ(result.failure, "");
}

TEST(Sandbox, EndsItsCommandsWhenItGoes) {
  std::optional<Sandbox> sandbox{test_options()};
  auto process = sandbox->start({.argv = {"sleep", "1000"}});
  sandbox.reset();
  EXPECT_EQ(process.wait().status, Status::kVmFailure);
}

}  // namespace
}  // namespace thaw::test
