#include "tests/support/images.h"

#include "base/units.h"
#include "tests/kvm/support.h"
#include "thaw/live.h"

namespace thaw::test {
namespace {

using enum Member::Type;
using ImportedImage = ImageTest;

Member program(const std::string& path, const std::string& on_host) { return {path, read_file(on_host, 16 * kMiB)}; }

// Busybox, with no Python, no bash and no user 1000.
ImageRecipe small_system() {
  std::vector<Member> base{program("opt/bin/busybox", built("tests/tools/busybox")),
                           {"etc/passwd", "root:x:0:0::/root:/bin/sh\n"},
                           {"data/gone", "1"},
                           {"data/private", "root's\n", kFile, 0600},
                           {"data/owned", "1", kFile, 04750, 70000, 42},
                           {"data/hard", "data/owned", kHardLink},
                           {"data/!before-the-dots", "1"},
                           {"data/large", random_bytes(9000, 1)}};
  for (const char* name : {"sh", "cat", "id", "ls", "stat", "sha256sum", "wc"}) {
    base.push_back({concat("opt/bin/", name), "busybox", kLink});
  }
  for (int i = 0; i < 500; ++i) base.push_back({concat("many/file-number-", i), "1"});
  return {.layers = {tar_of(base), tar_of({{"data/.wh.gone"}, {"data/new", "new\n"}})},
          .env = {"PATH=/opt/bin", "GREETING=hello", "LANG=C"},
          .user = "root",
          .workdir = "/data"};
}

TEST_F(ImportedImage, FromARegistryRunsAndItsSavedSandboxesOutliveIt) {
  const Layout layout{{small_system()}};
  const auto image = import(Registry{}.push(layout, "small"));
  const SandboxOptions options{
      .image = "made", .memory_bytes = 64 * kMiB, .disk_bytes = 8 * kMiB, .locations = locations_};
  Sandbox sandbox{options};
  EXPECT_EQ(sandbox.image_digest(), image.digest);
  EXPECT_EQ(output_in(sandbox, sh("id; echo $GREETING $LANG $PWD; echo mine >file; cat file /data/new; ls /data /tmp")),
            "uid=1000(user) gid=1000(user)\nhello C /home/user\nmine\nnew\n"
            "/data:\n!before-the-dots\nhard\nlarge\nnew\nowned\nprivate\n\n/tmp:\n");
  EXPECT_EQ(output_in(sandbox, sh("stat -c '%u %g %a %h %Y' /data/hard; cat /many/* /data/!* | wc -c")),
            concat("70000 42 4750 2 ", kMemberTime, "\n501\n"));
  EXPECT_EQ(sandbox.read_file("/data/large"), random_bytes(9000, 1));
  EXPECT_THAT(sandbox.run({.argv = {"cat", "/data/private"}}).err.data, HasSubstr("Permission denied"));
  EXPECT_EQ(output_in(sandbox, {.argv = {"cat", "/data/private"}, .user = "root"}), "root's\n");
  EXPECT_THAT(sandbox.run(python("1")).err.data, HasSubstr("python3: command not found"));
  EXPECT_EQ(printed_by(thaw({"run", "--image", image.digest, "--memory=64M", "--disk=8M", "--env=LANG=mine", "--", "sh",
                             "-c", "echo $GREETING $LANG"})),
            "hello mine\n");

  const LiveSandboxes live{locations_};
  const auto id = live.create(options);
  live.pause(id);
  sandbox.save("before");
  images_.remove("made");
  live.collect_garbage();
  EXPECT_THAT(list_folder(home_ / "templates"), ::testing::IsEmpty());
  sandbox.save("after");
  for (const char* name : {"before", "after"}) {
    Sandbox saved{{.from = name, .locations = locations_}};
    EXPECT_EQ(output_in(saved, sh("echo $GREETING; cat file /etc/group")),
              "hello\nmine\nroot:x:0:\nuser:!thaw:1000:\n");
  }
  live.resume(id);
  auto resumed = live.attach(id);
  EXPECT_EQ(output_in(resumed, sh("echo $GREETING")), "hello\n");
  live.remove(id);
}

// musl's loader is a program too, and prints its version.
TEST_F(ImportedImage, OfOneMuslProgramAndNoShellRuns) {
  import(files_.add("musl.tar", tar_of({program("lib/ld-musl-x86_64.so.1", built("tests/tools/libc.so")),
                                        {"script", "#!/lib/ld-musl-x86_64.so.1 --version\n"},
                                        {"run", "/nowhere", kLink}})));
  Sandbox sandbox{{.image = "made", .memory_bytes = 64 * kMiB, .disk_bytes = 8 * kMiB, .locations = locations_}};
  EXPECT_THAT(sandbox.run({.argv = {"/script"}}).err.data, HasSubstr("musl libc (x86_64)"));
  EXPECT_EQ(sandbox.run(sh("true")).shell_code(), 127);
}

TEST_F(ImportedImage, HasATemplateThatDoesNotKeepItsFirstUsersDisk) {
  import(files_.add("root.tar", tar_of({{"file", "1"}})));
  for (const std::uint64_t size : {8 * kMiB, 256 * kMiB}) {
    EXPECT_EQ(Sandbox({.image = "made", .disk_bytes = size, .locations = locations_}).usage().disk_bytes, size);
  }
}

}  // namespace
}  // namespace thaw::test
