#include <fcntl.h>
#include <sys/stat.h>

#include <thread>

#include "base/io.h"
#include "sandbox/store/snapshot.h"
#include "tests/sandbox/stored_home.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

class StoreTest : public ::testing::Test {
 protected:
  // The memory can be linked to, and the image has to be copied.
  Snapshot fill(SnapshotStore::Writer& draft, const std::string& state) const {
    Snapshot snapshot{.manifest = {.image_digest = "sha256:1"},
                      .state = draft.make("state"),
                      .changes = draft.make("changes"),
                      .memory = open_file(memory_, O_RDONLY),
                      .image = memory_file("image")};
    write_all(snapshot.state.get(), state);
    return snapshot;
  }

  void save(const std::string& name, const std::string& state) const {
    SnapshotStore::Writer draft{store_, SnapshotKind::kSaved, name};
    draft.commit(fill(draft, state));
  }

  std::string state_of(const std::string& name) const {
    return contents_of(store_.open(SnapshotKind::kSaved, name).state.get());
  }

  TempFolder home_;
  std::string memory_ = home_.add("templates/memory", "memory");
  SnapshotStore store_{{.prefix = "/", .home = home_.path()}};
};

TEST_F(StoreTest, ASaveIsWholeOrLeavesTheOldOne) {
  save("a", "old");
  {
    SnapshotStore::Writer abandoned{store_, SnapshotKind::kSaved, "a"};
    fill(abandoned, "half");
  }
  EXPECT_EQ(state_of("a"), "old");
  save("a", "new");
  EXPECT_EQ(state_of("a"), "new");
  EXPECT_THAT(list_folder(home_ / "stored"), SizeIs(2));  // It, and its image.
}

TEST_F(StoreTest, SavesThatOverlapLeaveOneFolder) {
  const auto save_often = [this] {
    for (int time = 0; time < 5; ++time) save("a", "state");
  };
  std::array<std::jthread, 4> threads;
  for (auto& thread : threads) thread = std::jthread{save_often};
  threads = {};
  EXPECT_THAT(list_folder(home_ / "stored"), SizeIs(2));
}

TEST_F(StoreTest, WhatIsSavedKeepsAllThatItNeeds) {
  save("a", "1");
  save("b", "2");
  home_.add("stored/killed/state", "half");
  std::filesystem::remove_all(home_ / "templates");
  EXPECT_TRUE(store_.remove(SnapshotKind::kSaved, "a"));
  store_.collect_garbage();
  const auto kept = store_.open(SnapshotKind::kSaved, "b");
  EXPECT_EQ(contents_of(kept.memory.get()) + contents_of(kept.image.get()), "memoryimage");
  EXPECT_THAT(list_folder(home_ / "stored"), SizeIs(2));
  store_.remove(SnapshotKind::kSaved, "b");
  store_.collect_garbage();
  EXPECT_THAT(list_folder(home_ / "stored"), SizeIs(0));
}

TEST_F(StoreTest, ACollectionNeitherTakesNorWaitsForASaveUnderWay) {
  SnapshotStore::Writer draft{store_, SnapshotKind::kSaved, "a"};
  const auto snapshot = fill(draft, "whole");
  EXPECT_EQ(store_.collect_garbage(), 0U);
  draft.commit(snapshot);
  EXPECT_EQ(state_of("a"), "whole");
}

TEST_F(StoreTest, FailuresAreSortedByWhoseFaultTheyAre) {
  EXPECT_EQ(kind_thrown_by([&] { state_of("a"); }), ErrorKind::kNotFound);
  EXPECT_EQ(kind_thrown_by([&] { state_of("a/b"); }), ErrorKind::kRequest);
  save("a", "");
  std::filesystem::remove(home_ / "saved/a/manifest");
  home_.add("saved/a/manifest", "damaged");
  EXPECT_EQ(kind_thrown_by([&] { state_of("a"); }), ErrorKind::kHost);
}

TEST_F(StoreTest, ABadNameOrAMissingPartIsNamed) {
  for (const char* name : {"", "..", "a/b", "-x"})
    EXPECT_THAT(error_of([&] { save(name, ""); }), HasSubstr("cannot name"));
  EXPECT_THAT(error_of([&] { state_of("a"); }), HasSubstr("no saved sandbox 'a'"));
  save("a", "");
  std::filesystem::remove(home_ / "saved/a/changes");
  EXPECT_THAT(error_of([&] { state_of("a"); }), HasSubstr("changes"));
  EXPECT_THAT(LiveSandboxes({"/", home_.path()}).list().at(0).problem, HasSubstr("changes"));
}

TEST_F(StoreTest, ALinkThatLeadsElsewhereTakesNothingWithIt) {
  save("a", "1");
  std::filesystem::create_symlink("..", home_ / "saved/b");
  EXPECT_TRUE(store_.remove(SnapshotKind::kSaved, "b"));
  EXPECT_EQ(state_of("a"), "1");
}

TEST(Manifest, KeepsASandboxsDefaults) {
  const Command defaults{.env = {{"A", "\xff"}}, .secrets = {{"B", "c"}}, .workdir = "/tmp", .cpu_time = 2s};
  const auto file = memory_file();
  write_manifest(file.get(), {.options = {.cpus = 3, .defaults = defaults}, .lived = 5s});
  const auto read = read_manifest(file.get());
  EXPECT_EQ(read.options.cpus, 3U);
  EXPECT_EQ(read.options.defaults.env, defaults.env);
  EXPECT_EQ(read.options.defaults.secrets, defaults.secrets);
  EXPECT_EQ(read.options.defaults.cpu_time, 2s);
  EXPECT_EQ(read.options.defaults.timeout, std::nullopt);
  EXPECT_EQ(read.lived, 5s);
}

class Privacy : public StoredHome {
 protected:
  // Each way into the home that needs no guest.
  static void expect_refused(const std::string& home, const std::string& cause) {
    const Locations locations{.prefix = "/", .home = home};
    const auto before = list_folder(home);
    const auto refusal = AllOf(HasSubstr(cause), HasSubstr("THAW_HOME"));
    EXPECT_THAT(error_of([&] { LiveSandboxes{locations}.list(); }), refusal);
    EXPECT_THAT(error_of([&] { LiveSandboxes{locations}.resume("a"); }), refusal);
    EXPECT_THAT(error_of([&] { Sandbox{{.from = "a", .locations = locations}}; }), refusal);
    EXPECT_THAT(error_of([&] { ResultCache(locations, std::chrono::hours{1}); }), refusal);
    EXPECT_THAT(error_of([&] { verify(locations); }), refusal);
    EXPECT_THAT(error_of([&] { LiveSandboxes{locations}.collect_garbage(); }), refusal);
    EXPECT_EQ(list_folder(home), before);
  }
};

TEST_F(Privacy, NothingIsOpenToOthersWhateverTheUmask) {
  const auto usual = ::umask(0);
  build_template("base");
  save("a", "1");
  save("b", "2", SnapshotKind::kPaused);
  cache().keep("sha256:a", result_with("3"));
  record("4");
  ::umask(usual);
  int count = 0;
  for (const auto& entry : fs::recursive_directory_iterator{root_.path()}) {
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
    ++count;
  }
  EXPECT_GT(count, 25);
}

TEST_F(Privacy, AStoredFileIsReadOnlyOnceItIsFinishedAndNoSooner) {
  const auto path = root_ / "file";
  const auto file = root_.create("file");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);

  build_template("base");
  save("a", "1");
  for (const auto& entry : fs::recursive_directory_iterator{home_}) {
    if (!entry.is_regular_file() || entry.path().extension() == ".lock") continue;
    EXPECT_EQ(entry.status().permissions(), fs::perms::owner_read) << entry;
  }
}

TEST_F(Privacy, AHomeThatOthersCanWriteToIsRefusedUntilThatIsMended) {
  build_template("base");
  save("a", "1");
  for (const mode_t mode : {0777U, 01777U, 0702U}) {
    ASSERT_EQ(::chmod(home_.c_str(), mode), 0);
    expect_refused(home_, "others can write to " + quote(home_));
  }
  ASSERT_EQ(::chmod(home_.c_str(), 0755), 0);
  EXPECT_EQ(LiveSandboxes{locations()}.list().at(0).image, "1");
}

TEST_F(Privacy, SoIsAFolderInIt) {
  build_template("base");
  save("a", "1");
  for (const char* name : {"templates", "stored", "saved"}) {
    ASSERT_EQ(::chmod(at(name).c_str(), 0777), 0);
    EXPECT_THAT(error_of([&] { verify(locations()); }), HasSubstr("others can write to " + quote(at(name))));
    ASSERT_EQ(::chmod(at(name).c_str(), 0700), 0);
  }
}

TEST_F(Privacy, OnlyAGroupOfTheUsersOwnMayWrite) {
  build_template("base");
  ASSERT_EQ(::chmod(home_.c_str(), 0775), 0);
  const auto is_refused = [&] { return error_of([&] { verify(locations()); }).find("others") != std::string::npos; };
  EXPECT_EQ(is_refused(), ::getegid() != ::geteuid());
  const bool has_other_group = ::chown(home_.c_str(), ::geteuid(), ::geteuid() + 1) == 0;  // Root can.
  EXPECT_EQ(is_refused(), has_other_group || ::getegid() != ::geteuid());
}

// Root can give a folder away, and to anyone else, root's folders are another's.
TEST_F(Privacy, AnotherUsersHomeIsRefused) {
  fs::create_directory(home_, root_.path());
  const bool is_given_away = ::chown(home_.c_str(), ::geteuid() + 1, ::getegid()) == 0;
  expect_refused(is_given_away ? home_ : "/usr", "belongs to user");
}

}  // namespace
}  // namespace thaw::test
