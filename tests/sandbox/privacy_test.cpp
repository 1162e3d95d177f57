#include <sys/stat.h>

#include "base/io.h"
#include "tests/sandbox/stored_home.h"

namespace thaw::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;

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
