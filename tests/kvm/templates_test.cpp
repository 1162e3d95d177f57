#include <atomic>
#include <filesystem>
#include <future>

#include "base/units.h"
#include "tests/kvm/support.h"
#include "tests/support/images.h"

namespace thaw::test {
namespace {

namespace fs = std::filesystem;

class Templates : public ImageTest {
 protected:
  Templates() { import_busybox(); }

  std::vector<fs::path> folders() const {
    std::vector<fs::path> found;
    for (const auto& entry : fs::directory_iterator{home_ / "templates"}) {
      if (entry.is_directory()) found.push_back(entry.path());
    }
    return found;
  }
};

TEST_F(Templates, RestoreEveryCpuAndMemoryPastFourGigabytes) {
  Sandbox sandbox{{.image = "base", .memory_bytes = 4 * kGiB + 512 * kMiB, .cpus = 2, .locations = locations_}};
  EXPECT_EQ(output_in(sandbox, sh("nproc; for cpu in 1 2; do taskset $cpu sleep 0.1 && echo ok; done;"
                                  "grep -c 'System RAM' /proc/iomem;"
                                  "awk '/MemTotal/ { print ($2 > 4 * 1024 * 1024) }' /proc/meminfo")),
            "2\nok\nok\n3\n1\n");
}

TEST_F(Templates, AreBuiltOnceAndAgainWhenDamaged) {
  std::atomic<int> builds = 0;
  const SandboxOptions options{
      .image = "base", .memory_bytes = 96 * kMiB, .locations = locations_, .progress = [&](auto) { ++builds; }};
  const auto run = [&] { return Sandbox{options}.run({.argv = {"true"}}).shell_code(); };
  auto other = std::async(std::launch::async, run);
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(other.get(), 0);
  EXPECT_EQ(builds, 1);
  ASSERT_EQ(folders().size(), 1U);
  EXPECT_EQ(fs::status(home_ / "templates").permissions(), fs::perms::owner_all);

  Sandbox survivor{options};
  const auto state = folders()[0] / "state";
  fs::permissions(state, fs::perms::owner_write, fs::perm_options::add);
  fs::resize_file(state, 100);
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(builds, 2);

  const auto hog = survivor.run(sh(R"(echo before; awk 'BEGIN { while (1) kept[++n] = sprintf("%1000000d", n) }')"));
  EXPECT_EQ(hog.status, Status::kOutOfMemory) << hog.json();
  EXPECT_EQ(hog.out.data, "before\n");
  EXPECT_EQ(output_in(survivor, sh("echo alive")), "alive\n");
}

}  // namespace
}  // namespace thaw::test
