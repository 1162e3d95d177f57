#include "tests/support/files.h"

#include <filesystem>

#include "sandbox/exec/artifacts.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

namespace fs = std::filesystem;

class DestinationTest : public ::testing::Test {
 protected:
  void add(const std::string& path) const {
    out_.add_file({.path = path, .mode = 04755}, [](int file) {
      write_all(file, "guest's");
      return true;
    });
  }

  TempFolder folder_;
  std::string precious_ = folder_.add("outside/precious", "host's");
  Destination out_{folder_ / "out"};
};

TEST_F(DestinationTest, APathThatLeadsOutIsRefused) {
  for (const std::string& path : {precious_, concat("../outside/precious"), concat("a/../../x"), concat(""),
                                  concat("."), concat("a/"), concat("..", '\0', "/x")}) {
    EXPECT_THROW(add(path), std::system_error) << path;
  }
  EXPECT_THAT(list_folder(folder_.path()), ::testing::ElementsAre("out", "outside"));
  EXPECT_TRUE(fs::is_empty(folder_ / "out"));
}

TEST_F(DestinationTest, NoLinkIsWrittenThrough) {
  out_.add_link({.path = "folder", .target = folder_ / "outside"});
  out_.add_link({.path = "file", .target = precious_});
  fs::create_hard_link(precious_, folder_ / "out/hard");
  EXPECT_THROW(add("folder/precious"), std::system_error);
  EXPECT_THROW(out_.add_folder({.path = "folder/new"}), std::system_error);
  add("file");
  add("hard");
  EXPECT_EQ(read_file(precious_, 100), "host's");
  EXPECT_THAT(list_folder(folder_ / "outside"), ::testing::ElementsAre("precious"));
  EXPECT_EQ(read_file(folder_ / "out/file", 100), "guest's");
  EXPECT_EQ(fs::status(folder_ / "out/file").permissions() & fs::perms::set_uid, fs::perms::none);
}

TEST_F(DestinationTest, AFileThatIsGivenUpLeavesTheOldOne) {
  add("a/b");
  EXPECT_FALSE(out_.add_file({.path = "a/b"}, [](int) { return false; }));
  EXPECT_THAT(list_folder(folder_ / "out/a"), ::testing::ElementsAre("b"));
  EXPECT_EQ(read_file(folder_ / "out/a/b", 100), "guest's");
}

TEST(Mime, GoesByTheLastExtension) {
  EXPECT_EQ(mime_type("a.csv/PLOT.PNG"), "image/png");
  EXPECT_EQ(mime_type("a.png/data"), "application/octet-stream");
}

}  // namespace
}  // namespace thaw::test
