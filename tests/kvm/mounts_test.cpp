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
  auto options = small_options();
  options.mounts = {{data.path(), "/data"}, {more.path(), "a/b"}};
  Sandbox sandbox{options};
  data.add("deep/private", "two\n");
  data.add("late", "");

  EXPECT_EQ(output_in(sandbox, shell("cat /data/in a/b/file; ls /data; touch a/mine")), "one\nmore\ndeep\nin\nout\n");
  EXPECT_THAT(sandbox.run(shell("cat /data/out")).err.data, HasSubstr("No such file"));
  EXPECT_THAT(sandbox.run({.argv = {"touch", "/data/new"}, .user = "root"}).err.data, HasSubstr("Read-only"));
  EXPECT_EQ(run_program(thaw_run({"--memory=128M", "--mount", data.path() + ":/data", "--", "cat", "/data/in"})).out,
            "two\n");
}

TEST(Mount, StaysWithASavedSandboxWhenItsFolderHasGone) {
  auto options = small_options();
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

// Only the soak fills the file; otherwise it has holes between the marks.
TEST(Mount, LargerThanTheGuestsMemoryIsReadWhole) {
  const TempFolder data;
  const thaw::TempFolder roomy{built("tests/home-")};  // The emulated host's /tmp is too small to pack 1 GiB in.
  const auto home = soak(0, 1) == 1 ? roomy.path() : suite_home();
  const auto file = open_file(data / "large", O_WRONLY | O_CREAT, 0644);
  const auto filling = random_bytes(static_cast<std::size_t>(soak(16, 64 << 20)), 1);
  for (std::uint64_t at = 64 * kMiB; at <= static_cast<std::uint64_t>(soak(192, 1024)) * kMiB; at += 64 * kMiB)
    write_at(file.get(), std::as_bytes(std::span{filling}), at - filling.size());
  const std::string sum = R"(import sys, zlib
file, sum = open(sys.argv[1], 'rb'), 0
while piece := file.read(1 << 20): sum = zlib.crc32(piece, sum)
print(sum, file.tell()))";
  const auto ran = run_program(thaw_run({concat("--memory=", soak(128, 256), 'M'), "--timeout=20m", "--mount",
                                         data.path() + ":/data", "--", "python3", "-c", sum, "/data/large"},
                                        home));
  EXPECT_EQ(ran.out, run_program({"/usr/bin/python3", "-c", sum, data / "large"}).out) << ran.err;
  EXPECT_EQ(ran.code, 0);
  fs::remove_all(suite_home() + "/mounts");
}

}  // namespace
}  // namespace thaw::test
