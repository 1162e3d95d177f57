#include "tests/support/images.h"

#include <sys/stat.h>

#include "base/units.h"

// What becomes of an image's files.
namespace thaw::test {
namespace {

using ::testing::ContainsRegex;
using enum Member::Type;
using ImageFiles = ImageTest;

std::string text_of(const std::string& path) { return read_file(path, kMiB); }

TEST_F(ImageFiles, WhiteoutsHideOnlyLowerLayers) {
  const auto image = import_layers({{{"a/gone", "a secret"},
                                     {"a/kept", "1"},
                                     {"a/folder/deep", "1"},
                                     {"a/again", "1"},
                                     {"opaque/old", "1"},
                                     {"opaque/sub/old", "1"}},
                                    {{"a/.wh.gone"},
                                     {"./a/.wh.folder"},
                                     {"a/again", "2"},
                                     {"a/.wh.again"},
                                     {"a/.wh.never-there"},
                                     {"opaque/sub/early", "2"},
                                     {"opaque/.wh..wh..opq"},
                                     {"opaque/late", "2"}}});
  const auto root = unpack(image);
  EXPECT_THAT(list_folder(*root / "a"), ElementsAre("again", "kept"));
  EXPECT_EQ(text_of(*root / "a/again"), "2");
  EXPECT_THAT(list_folder(*root / "opaque"), ElementsAre("late", "sub"));
  EXPECT_THAT(list_folder(*root / "opaque/sub"), ElementsAre("early"));
  EXPECT_THAT(text_of(file_of(image)), Not(HasSubstr("a secret")));
}

TEST_F(ImageFiles, AnEntryReplacesOneOfAnotherKind) {
  const auto root = unpack(import_layers(
      {{{"folder/old", "1"}, {"file", "1"}, {"target/kept", "1"}, {"link", "target", kLink}, {"merged/old", "1"}},
       {{"folder", "2"},
        {"file/", "", kFolder},
        {"link/", "", kFolder},
        {"link/.wh..wh..opq"},
        {"merged/", "", kFolder}}}));
  EXPECT_EQ(text_of(*root / "folder"), "2");
  EXPECT_TRUE(fs::is_directory(*root / "file"));
  EXPECT_THAT(list_folder(*root / "link"), IsEmpty());
  EXPECT_THAT(list_folder(*root / "target"), ElementsAre("kept"));
  EXPECT_THAT(list_folder(*root / "merged"), ElementsAre("old"));
}

TEST_F(ImageFiles, KeepOwnersModesTimesAndLinks) {
  const auto image = import_layers({{{"one", "old", kFile, 04750, 70000, 42},
                                     {"two", "one", kHardLink},
                                     {"three", "./one", kHardLink},
                                     {"soft", "../nowhere", kLink},
                                     {"pipe", "", kPipe},
                                     {"disk", "", kDevice}},
                                    {{"one", "new"}}});
  EXPECT_THAT(inode_of(image, "/two"), AllOf(ContainsRegex("Uid: 70000 +Gid: 42 +Access: 0750"), HasSubstr("Links: 2"),
                                             HasSubstr("2023-11-14 22:13:20")));
  const auto root = unpack(image);
  EXPECT_EQ(text_of(*root / "one") + text_of(*root / "two") + text_of(*root / "three"), "newoldold");
  EXPECT_EQ(fs::read_symlink(*root / "soft"), "../nowhere");
  EXPECT_TRUE(fs::is_fifo(*root / "pipe"));
  EXPECT_FALSE(fs::exists(*root / "disk"));
}

// Sizes on both sides of a tail's and a block's end, and a folder of several blocks.
TEST_F(ImageFiles, ComeBackToTheByteFromAFolderAndFromEachKindOfTar) {
  for (const unsigned size : {0U, 1U, 2047U, 2048U, 2049U, 4095U, 4096U, 4097U, 6144U, 8192U, 300'001U}) {
    files_.add(concat("root/data/size-", size), random_bytes(size, size));
  }
  for (unsigned i = 0; i < 400; ++i) files_.add(concat("root/data/many/", std::string(i % 61, '-'), i), concat(i));
  for (const std::string& name : Argv{"caf\xc3\xa9", "cafe\xcc\x81", "\xff\n *", std::string(255, 'n')}) {
    files_.add("root/data/" + name, name);
  }
  fs::resize_file(files_.add("root/data/sparse", "start"), kMiB);
  fs::create_hard_link(files_ / "root/data/caf\xc3\xa9", files_ / "root/data/hard");
  fs::create_symlink(std::string(4000, 'x'), files_ / "root/data/long");
  const auto differences = [&](const std::string& source) {
    const auto ran =
        run_program({"diff", "-r", "--no-dereference", files_ / "root/data", *unpack(import(source)) / "data"});
    return concat(ran.code, ran.out, ran.err);
  };
  EXPECT_EQ(differences(files_ / "root"), "0");
  for (const char* format : {"--format=posix", "--format=gnu"}) {
    printed_by({"tar", "-cSf", files_ / "root.tar", format, "-C", files_ / "root", "."});
    EXPECT_EQ(differences(files_ / "root.tar"), "0") << format;
  }
}

TEST_F(ImageFiles, LinksAreFollowedWithinTheImageAlone) {
  const auto outside = files_.add("outside", "the host's");
  const auto root = unpack(import_layers({{{"escape", files_.path(), kLink},
                                           {"escape/planted", "1"},
                                           {"escape/.wh.outside"},
                                           {"etc/passwd", outside, kLink},
                                           {"usr/lib/", "", kFolder},
                                           {"lib", "usr/lib", kLink}},
                                          {{"lib/library", "2"}, {"/absolute", "2"}}}));
  EXPECT_THAT(list_folder(files_.path()), ElementsAre("outside"));
  EXPECT_EQ(text_of(outside), "the host's");
  EXPECT_THAT(list_folder(root->path() + files_.path()), ElementsAre("planted"));
  EXPECT_THAT(text_of(*root / "etc/passwd"), Not(HasSubstr("the host's")));
  EXPECT_EQ(text_of(*root / "usr/lib/library") + text_of(*root / "absolute"), "22");
}

TEST_F(ImageFiles, AFoldersLinksAndPipesAreNotOpened) {
  const auto outside = files_.add("outside/file", "the host's");
  files_.add("root/a", "1");
  fs::create_symlink(outside, files_ / "root/manifest.json");
  fs::create_symlink(files_ / "outside", files_ / "root/etc");
  ASSERT_EQ(::mkfifo((files_ / "root/pipe").c_str(), 0600), 0);
  EXPECT_THAT(text_of(file_of(import(files_ / "root"))), Not(HasSubstr("the host's")));
  EXPECT_THAT(list_folder(files_ / "outside"), ElementsAre("file"));
}

TEST_F(ImageFiles, APathThatCannotBeInTheImageIsRefused) {
  const std::vector<std::pair<std::vector<Member>, std::string>> cases{
      {{{"../out", "1"}}, "layer 1 of 1: the path '../out' escapes"},
      {{{"/a/../../out", "1"}}, "escapes"},
      {{{"../.wh.out"}}, "escapes"},
      {{{"up", "../..", kLink}, {"up/out", "1"}}, "'up/out' escapes from the image's root through a link"},
      {{{"hard", "../../etc/passwd", kHardLink}}, "escapes"},
      {{{"hard", "/etc/passwd", kHardLink}}, "no file of the image"},
      {{{"a/", "", kFolder}, {"a/hard", "a", kHardLink}}, "no file of the image"},
      {{{"loop", "loop", kLink}, {"loop/a", "1"}}, "loop of links"},
      {{{"file", "1"}, {"file/a", "1"}}, "no folder"},
      {{{"a/.wh..."}}, "names no file"},
      {{{"empty", "", kLink}}, "empty"},
      {{{".", "/", kLink}}, "root is no folder"},
      {{}, "no files"}};
  for (const auto& [members, cause] : cases) EXPECT_THAT(refusal_of_layer(members), HasSubstr(cause));
}

TEST_F(ImageFiles, WhatTheGuestNeedsIsAdded) {
  const auto image = import_layers({{{"./", "", kFolder, 0700, 5},
                                     {"run", "/var/run", kLink},
                                     {"var/run/", "", kFolder},
                                     {"proc", "a file"},
                                     {"etc/hosts/", "", kFolder},
                                     {"etc/passwd", "user:x:7:7::/:/bin/sh"},
                                     {"var/home/", "", kFolder},
                                     {"home", "var/home", kLink}}});
  EXPECT_THAT(inode_of(image, "/"), ContainsRegex("Uid: 0 +Gid: 0 +Access: 0755"));
  EXPECT_THAT(inode_of(image, "/var/home/user"), ContainsRegex("Uid: 1000 +Gid: 1000"));
  const auto root = unpack(image);
  for (const char* name : {"dev", "proc", "sys", "run", "run/thaw", "tmp", "root"}) {
    EXPECT_TRUE(fs::is_directory(fs::symlink_status(*root / name))) << name;
  }
  EXPECT_TRUE(fs::is_regular_file(*root / "etc/hosts"));
  EXPECT_EQ(text_of(*root / "etc/passwd"),
            "user:x:7:7::/:/bin/sh\nroot:x:0:0::/root:/bin/sh\nuser_:!thaw:1000:1000::/home/user:/bin/sh\n");
  EXPECT_EQ(text_of(*root / "etc/group"), "root:x:0:\nuser:!thaw:1000:\n");
}

TEST_F(ImageFiles, AnImagesOwnAccountsStay) {
  const std::string accounts = "root:x:0:0::/root:/bin/ash\nnode:x:1000:1000::/home/node:/bin/ash\n";
  EXPECT_EQ(text_of(*unpack(import_layers({{{"etc/passwd", accounts}}})) / "etc/passwd"), accounts);
}

TEST_F(ImageFiles, ProgramsForAnotherMachineAreRefused) {
  const auto ours = read_file(built("bin/thaw"), kGiB).substr(0, 64);
  auto foreign = ours;
  foreign[18] = '\xb7';
  EXPECT_THAT(refusal_of(files_.add("arm.tar", tar_of({{"bin/sh", foreign}}))), HasSubstr("architecture arm64"));
  EXPECT_NO_THROW(import(files_.add("both.tar", tar_of({{"bin/firmware", foreign}, {"bin/sh", ours}}))));
}

}  // namespace
}  // namespace thaw::test
