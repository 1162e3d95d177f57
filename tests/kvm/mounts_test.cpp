#include <fcntl.h>

#include <filesystem>

#include "base/units.h"
#include "tests/kvm/support.h"
#include "thaw/live.h"

namespace thaw::test {
namespace {

namespace fs = std::filesystem;

TEST(Mount, ShowsAFolderReadOnlyAsItWas) {
  const TempFolder data, more, outside;
  fs::permissions(data.add("deep/private", "one\n"), fs::perms::owner_read | fs::perms::owner_write);
  more.add("file", "more\n");
  fs::create_symlink(outside.add("secret", "secret"), data / "out");
  fs::create_symlink("deep/private", data / "in");
  auto options = test_options();
  options.mounts = {{data.path(), "/data"}, {more.path(), "a/b"}};
  Sandbox sandbox{options};
  data.add("deep/private", "two\n");
  data.add("late", "");

  EXPECT_EQ(output_in(sandbox, shell("cat /data/in a/b/file; ls /data; touch a/mine")), "one\nmore\ndeep\nin\nout\n");
  EXPECT_THAT(sandbox.run(shell("cat /data/out")).err.data, HasSubstr("No such file"));
  EXPECT_THAT(sandbox.run({.argv = {"touch", "/data/new"}, .user = "root"}).err.data, HasSubstr("Read-only"));
  EXPECT_EQ(run_program(thaw_run({"--mount", data.path() + ":/data", "--", "cat", "/data/in"})).out, "two\n");
}

TEST(Mount, StaysWithASavedSandboxWhenItsFolderHasGone) {
  auto options = test_options();
  {
    const TempFolder data;
    data.add("file", "kept");
    options.mounts = {{data.path(), "/data"}};
    Sandbox{options}.save("mounted");
  }
  const LiveSandboxes live{options.locations};
  fs::remove_all(suite_home() + "/mounts");
  const TempFolder more;
  more.add("file", " and added");
  Sandbox saved{{.from = "mounted", .locations = options.locations, .mounts = {{more.path(), "/more"}}}};
  EXPECT_EQ(output_in(saved.fork().at(0), shell("cat /data/file /more/file")), "kept and added");
  live.remove("mounted");
}

// Each 64 MiB of the file end with `filled_bytes` of data, and the rest is holes.
void expect_a_whole_file(std::uint64_t size, std::size_t filled_bytes) {
  const TempFolder data;
  const auto file = open_file(data / "large", O_WRONLY | O_CREAT, 0644);
  const auto filling = random_bytes(filled_bytes, 1);
  for (std::uint64_t at = 64 * kMiB; at <= size; at += 64 * kMiB)
    write_at(file.get(), std::as_bytes(std::span{filling}), at - filling.size());
  const std::string sum = R"(import sys, zlib
file, sum = open(sys.argv[1], 'rb'), 0
while piece := file.read(1 << 20): sum = zlib.crc32(piece, sum)
print(sum, file.tell()))";
  const auto ran = run_program(
      thaw_run({"--timeout=20m", "--mount", data.path() + ":/data", "--", "python3", "-c", sum, "/data/large"}));
  EXPECT_EQ(ran.out, run_program({"/usr/bin/python3", "-c", sum, data / "large"}).out) << ran.err;
  EXPECT_EQ(ran.code, 0);
  fs::remove_all(suite_home() + "/mounts");
}

TEST(Mount, LargerThanTheGuestsMemoryIsReadWhole) { expect_a_whole_file(192 * kMiB, 16); }
TEST(Mount, SlowAFullGigabyteIsReadWhole) { expect_a_whole_file(kGiB, 64 * kMiB); }

}  // namespace
}  // namespace thaw::test
