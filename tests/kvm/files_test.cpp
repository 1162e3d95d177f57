#include "base/units.h"
#include "tests/kvm/support.h"

namespace thaw::test {
namespace {

using Files = SharedSandbox<>;

std::vector<std::string> listed(const Outcome& outcome) {
  std::vector<std::string> lines;
  lines.reserve(outcome.artifacts.size());
  for (const auto& artifact : outcome.artifacts) {
    lines.push_back(concat(artifact.path, ' ', artifact.size, artifact.skipped ? " skipped" : ""));
  }
  return lines;
}

TEST_F(Files, AFolderGoesInAndComesOutTheSame) {
  const TempFolder host;
  const std::string odd_name = "tree/a b/\xff\n-🎉", data = random_bytes(kMiB + 3, 1);
  host.add(odd_name, data);
  host.add("tree/empty", "");
  fs::create_directory(host / "tree/hollow");
  fs::create_symlink("/etc/passwd", host / "tree/link");
  fs::permissions(host.add("tree/read-only", "1"), fs::perms::owner_read);
  for (int time = 0; time < 2; ++time) sandbox().copy_in(host / "tree", "/tmp");
  EXPECT_TRUE(sandbox().read_file("/tmp/" + odd_name) == data);
  sandbox().copy_out("/tmp/tree", host / "back");
  EXPECT_EQ(run_program({"diff", "-r", "--no-dereference", host / "tree", host / "back"}).code, 0);
  EXPECT_EQ(fs::status(host / "back/empty").permissions() & fs::perms::owner_all, fs::perms::owner_all);
  EXPECT_EQ(fs::last_write_time(host / "back/empty"), fs::last_write_time(host / "tree/empty"));

  sandbox().copy_out("/tmp/tree/empty", host / "new/");
  sandbox().copy_in(host / "new/.", "/tmp/contents");
  EXPECT_EQ(output_of({.argv = {"ls", "/tmp/contents"}}), "empty\n");
}

TEST_F(Files, WhatCannotBeReadIsNamedAndHoldsNothing) {
  const TempFolder host;
  output_of(shell("mkdir -p /tmp/odd/shut; chmod 0 /tmp/odd/shut; mkfifo /tmp/pipe; head -c 2M /dev/zero >/tmp/large"));
  EXPECT_THAT(error_of([&] { sandbox().copy_out("/tmp/odd", host.path()); }), HasSubstr("odd/shut"));
  EXPECT_THAT(error_of([&] { sandbox().copy_out("absent", host.path()); }), HasSubstr("'absent'"));
  EXPECT_THAT(error_of([&] { sandbox().copy_in(host / "absent", "."); }), HasSubstr("absent"));
  EXPECT_THAT(error_of([] { sandbox().read_file("/etc/shadow"); }), HasSubstr("Permission denied"));
  EXPECT_THAT(error_of([] { sandbox().read_file("/tmp/pipe"); }), HasSubstr("pipe"));
  EXPECT_THAT(error_of([] { sandbox().read_file("/tmp/large", kKiB); }), HasSubstr("larger than 1K"));
  EXPECT_THAT(sandbox().with({.user = "root"}).read_file("/etc/shadow"), HasSubstr("root:"));
}

TEST_F(Files, ArtifactsAreWhatTheCommandChanged) {
  const TempFolder host;
  for (const char* name : {"untouched", "rewritten"}) sandbox().write_file(name, "old");
  auto command = shell(
      "printf new 1<>rewritten; mkdir -p 'a b' .cache; echo 1 >'a b/z.png'; : >.cache/x; : >.dot; ln -s /etc/passwd "
      "link;"
      "mkfifo fifo; head -c 2000 /dev/zero >large; echo 1 >shut; chmod 0 shut");
  command.artifact_limit = kKiB;
  command.out = host / "out";
  const auto result = sandbox().run(command);
  EXPECT_THAT(listed(result),
              ElementsAre(".dot 0", "a b/z.png 2", "large 2000 skipped", "rewritten 3", "shut 2 skipped"));
  EXPECT_THAT(result.not_copied, ElementsAre("link", "fifo"));
  EXPECT_THAT(result.out_error, HasSubstr("shut"));
  EXPECT_EQ(result.shell_code(), 125);
  EXPECT_EQ(result.artifacts.at(1).mime, "image/png");
  EXPECT_THAT(list_folder(command.out), ElementsAre(".dot", "a b", "rewritten"));
  EXPECT_EQ(read_file(command.out + "/rewritten", 10), "new");
  EXPECT_THAT(listed(sandbox().run({.code = Code{"open('only', 'w')"}, .list_artifacts = true})),
              ElementsAre("only 0"));
}

TEST_F(Files, OutBringsAllThatIsNewOrHasMoved) {
  const TempFolder host;
  auto guest = sandbox().with({.workdir = "/srv/new"});
  for (const char* name : {"/tmp/draft/in/a", "/tmp/draft/same"}) guest.write_file(name, "old");
  output_in(guest, shell("mv /tmp/draft/in draft; cp -r draft stays"));
  auto command = shell(
      "mv draft final; : >final/b; mkdir -p .next empty sub/.GIT; : >.next/c; : >sub/.GIT/config; head -c 6M /dev/zero "
      ">big;"
      "ln -s ../big sub/near; ln -s $PWD/big sub/far; ln -s ../.. sub/out");
  command.out = host.path();
  const auto result = guest.run(command);
  EXPECT_EQ(result.shell_code(), 0) << result.json();
  EXPECT_THAT(result.not_copied, ElementsAre("sub/out"));
  EXPECT_EQ(
      run_program({"sh", "-c", R"(cd "$0"; find . -mindepth 1 -printf '%P%l\n' | LC_ALL=C sort | xargs)", host.path()})
          .out,
      ".next .next/c big empty final final/a final/b sub sub/far../big sub/near../big\n");
  EXPECT_EQ(fs::file_size(host / "big"), 6 * kMiB);
}

TEST_F(Files, AWriteThatIsCutOffLeavesTheOldFile) {
  sandbox().write_file("~/kept/tool", "old", 0755);
  sandbox().upload("kept/tool").write("half");
  EXPECT_EQ(output_of(shell("ls -A kept; cat kept/tool")), "tool\nold");
  sandbox().make_link("kept/link", "tool");
  sandbox().write_file("kept/link", "new");
  EXPECT_EQ(output_of(shell("stat -c '%a %U' kept/tool; cat kept/tool")), "755 user\nnew");
}

TEST_F(Files, ACopyMakesAnyFolderAndKeepsModesAndTimes) {
  const TempFolder host;
  host.add("tree/team/file", "");
  run_program({"sh", "-c", R"(chmod 775 "$0"; touch -d @1600000000 "$0")", host / "tree/team"});
  sandbox().copy_in(host / "tree", "/mnt/data/tree");
  EXPECT_EQ(output_of(shell("stat -c '%a %Y %U' /mnt/data/tree/team")), "775 1600000000 user\n");
  sandbox().copy_out("/mnt/data/tree", host / "back");
  EXPECT_EQ(fs::last_write_time(host / "back/team"), fs::last_write_time(host / "tree/team"));
}

TEST_F(Files, AScriptRunsInAFolderThatItsUserCannotWriteTo) {
  EXPECT_EQ(output_of({.code = Code{.source = "pwd", .file_name = "job.sh"}, .workdir = "/opt"}), "/opt\n");
}

TEST_F(Files, OutBringsAFolderThatHasTakenAnothersNameAndKeepsItsMode) {
  const TempFolder out;
  auto guest = sandbox().with({.workdir = "/tmp/swap"});
  output_in(guest, shell("mkdir -m 700 site new; echo a >new/page"));
  auto command = shell("rmdir site; mv new site; : >site/stamp");
  command.out = out.path();
  EXPECT_EQ(guest.run(command).out_error, "");
  EXPECT_EQ(read_file(out.path() + "/site/page", 9), "a\n");
  guest.copy_out("site", out.path() + "/copy");
  for (const char* name : {"/site", "/copy"}) {
    EXPECT_EQ(std::filesystem::status(out.path() + name).permissions(), std::filesystem::perms::owner_all) << name;
  }
}

TEST_F(Files, AreListedWatchedRenamedAndRemoved) {
  using enum FileEvent::Kind;
  using ::testing::Field;
  auto& guest = sandbox();
  guest.write_file("/tmp/top/in/file", "12345", 0640);
  guest.make_link("/tmp/top/link", "in");
  const auto path = [](const char* text) { return Field(&FileInfo::path, text); };
  EXPECT_THAT(guest.list("/tmp/top"), ElementsAre(path("/tmp/top/in"), path("/tmp/top/link")));
  const auto file = guest.list("/tmp/top", 2).at(1);
  EXPECT_EQ(concat(file.path, ' ', file.size, ' ', file.uid), "/tmp/top/in/file 5 1000");
  EXPECT_EQ(file.mode, 0640U);
  EXPECT_TRUE(guest.file_info("/tmp/top/link").leads_to_folder);

  auto watch = guest.watch("/tmp/top", true);
  guest.rename("/tmp/top/in/file", "/tmp/top/moved");
  EXPECT_THAT(watch.next().value(), FieldsAre(kMovedAway, "in/file"));
  EXPECT_THAT(watch.next().value(), FieldsAre(kCreated, "moved"));
  watch.stop();
  EXPECT_FALSE(watch.next());

  EXPECT_THAT(error_of([&] { guest.remove("/etc/passwd"); }), HasSubstr("Permission denied"));
  guest.remove("/tmp/top");
  EXPECT_THAT(error_of([&] { guest.file_info("/tmp/top"); }), HasSubstr("No such file"));
}

void expect_bounded_memory_for(std::uint64_t size) {
  const TempFolder host;
  fs::resize_file(host.add("large", "start"), size);
  Sandbox sandbox{test_options()};
  const auto peak_kib = [] {
    const auto status = read_file("/proc/self/status", kMiB);
    return std::stoi(status.substr(status.find("VmHWM:") + 6));
  };
  write_file("/proc/self/clear_refs", "5");
  const auto before = peak_kib();
  sandbox.copy_in(host / "large", ".");
  sandbox.copy_out("large", host / "back");
  EXPECT_LT(peak_kib() - before, 8 * 1024);
  EXPECT_EQ(run_program({"cmp", host / "large", host / "back"}).code, 0);
}

TEST(LargeFiles, PassInBoundedMemory) { expect_bounded_memory_for(24 * kMiB); }
TEST(LargeFiles, SlowOneLargerThanTheGuestsMemoryPasses) { expect_bounded_memory_for(200 * kMiB); }

}  // namespace
}  // namespace thaw::test
