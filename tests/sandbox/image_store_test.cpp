#include "sandbox/store/image_store.h"

#include <fcntl.h>

#include "base/units.h"
#include "sandbox/model/masker.h"
#include "sandbox/vm/templates.h"
#include "tests/support/images.h"
#include "thaw/live.h"
#include "thaw/verify.h"

// Names, digests, the stored format and its garbage.
namespace thaw::test {
namespace {

using ::testing::UnorderedElementsAre;

class StoredImages : public ImageTest {
 protected:
  // The guest's files are only ever named here, so stand-ins will do.
  StoredImages() {
    for (const char* name : {"vmlinux", "initrd", "default.erofs"}) prefix_.add(concat("share/thaw/", name), name);
    prefix_.add("share/thaw/default.erofs.sha256", std::string(64, 'a'));
    fs::create_directory_symlink(built("bin"), prefix_ / "bin");
    locations_.prefix = prefix_.path();
    images_ = Images{locations_};
  }

  Image add(const std::string& name, const std::string& contents) const {
    return images_.import(files_.add("root.tar", tar_of({{"file", contents}})), name);
  }
  std::string digest_for(const std::string& name) const {
    return image_digest({.image = name, .locations = locations_});
  }
  std::vector<std::string> names() const {
    std::vector<std::string> found;
    for (const auto& image : images_.list()) found.push_back(image.name);
    return found;
  }

 private:
  TempFolder prefix_;
};

TEST_F(StoredImages, ADigestOutlastsItsNameUntilGarbageIsCollected) {
  const auto first = add("app:1", "first"), second = add("app:1", "second");
  EXPECT_EQ(digest_for("app:1"), second.digest);
  EXPECT_EQ(digest_for(first.digest), first.digest);
  EXPECT_EQ(digest_for(first.digest.substr(0, 19)), first.digest);
  EXPECT_THAT(error_of([&] { digest_for(first.digest.substr(0, 18)); }), HasSubstr("there is no image"));
  EXPECT_EQ(digest_for(digest_for("default")), digest_for("default"));
  EXPECT_THAT(names(), ElementsAre("default", "app:1", ""));
  EXPECT_GE(LiveSandboxes{locations_}.collect_garbage(), first.size_bytes);
  EXPECT_THAT(names(), ElementsAre("default", "app:1"));
}

TEST_F(StoredImages, AnImageGoesWithItsLastName) {
  const auto image = add("a", "same");
  add("b", "same");
  images_.remove("a");
  EXPECT_EQ(digest_for("b"), image.digest);
  images_.remove("b");
  EXPECT_FALSE(fs::exists(file_of(image)));
  add("a", "same");
  add("b", "same");
  images_.remove(image.digest);
  EXPECT_THAT(names(), ElementsAre("default"));
}

TEST_F(StoredImages, AFailedImportLeavesTheNameAsItWas) {
  const auto image = add("app", "1");
  EXPECT_THROW(images_.import(files_.add("bad.tar", "bad"), "app"), RequestError);
  EXPECT_THROW(
      images_.import(files_.path(), "app", {.progress = [](std::string_view) { throw RequestError{"enough"}; }}),
      RequestError);
  EXPECT_EQ(digest_for("app"), image.digest);
  EXPECT_THAT(list_folder(home_ / "images/drafts"), IsEmpty());
}

TEST_F(StoredImages, GarbageIsWhatNoImageAndNoImportNeeds) {
  const Installation installation{locations_};
  const auto add_template = [&](const std::string& name) {
    auto folder =
        template_generation(installation.kernel(), installation.initrd(), installation.image(name), HostCpu{}) + "1cpu";
    home_.add(concat("templates/", folder, "/memory"), "1");
    home_.add(concat("templates/", folder, ".lock"), "");
    return folder;
  };
  for (const char* name : {"kept", "removed", "replaced"}) add(name, name);
  const auto usual = add_template("default"), kept = add_template("kept");
  add_template("removed");
  add_template("replaced");
  images_.remove("removed");
  add("replaced", "anew");
  home_.add("images/drafts/killed/layout/blob", "1");
  const images::ImageStore store{installation};
  const images::ImageStore::Writer under_way{store, "coming"};

  LiveSandboxes{locations_}.collect_garbage();
  EXPECT_THAT(list_folder(home_ / "templates"), UnorderedElementsAre(usual, usual + ".lock", kept, kept + ".lock"));
  EXPECT_THAT(list_folder(home_ / "images/drafts"),
              ElementsAre(fs::path{under_way.draft().path()}.filename().string()));
}

TEST_F(StoredImages, ADamagedOrNewerImageIsRefusedAndCanBeImportedAgain) {
  const auto image = add("app", "1");
  const auto whole = read_file(file_of(image), kMiB);
  auto newer = whole, damaged = whole;
  newer[whole.size() - 12] = 2;
  damaged[whole.size() - 30] ^= 1;
  for (const auto& [bytes, cause] : {std::pair{newer, "format 2, and this thaw reads up to 1"},
                                     {damaged, "settings are damaged"},
                                     {whole.substr(0, 8192), "truncated"}}) {
    fs::remove(file_of(image));
    write_file(file_of(image), bytes);
    EXPECT_THAT(error_of([&] { digest_for("app"); }), HasSubstr(cause));
    EXPECT_THAT(images_.list().back().problem, HasSubstr(cause));
    add("app", "1");
    EXPECT_EQ(digest_for("app"), image.digest);
  }
}

// The fixture is a home that the first release wrote. It is never made anew.
TEST_F(StoredImages, FormatOneStillOpens) {
  printed_by({"tar", "-xf", checked_out("tests/fixtures/images-1.tar.gz"), "-C", home_.path()});
  const auto image = images_.list().back();
  EXPECT_EQ(image.name, "tiny");
  EXPECT_EQ(digest_for("tiny"), digest_of(read_file(file_of(image), kMiB)));
  EXPECT_EQ(image.settings.env, (Variables{{"GREETING", "hello"}}));
  EXPECT_EQ(image.settings.user + image.settings.workdir, "app/srv");
  EXPECT_EQ(read_file(*unpack(image) / "hello", kMiB), "hello\n");
}

TEST_F(StoredImages, TheCommandsImportListAndRemove) {
  const auto tar = files_.add("it's $(a) -file", tar_of({{"file", "1"}}));
  auto digest = printed_by(thaw({"image", "import", tar, "app"}));
  digest.pop_back();
  EXPECT_THAT(printed_by(thaw({"image", "ls"})), HasSubstr(concat("\napp      ", digest, "  1M\n")));
  EXPECT_THAT(printed_by(thaw({"image", "ls", "--json"})), HasSubstr(concat(R"({"name":"app","digest":")", digest)));
  expect_refusal(run_program(thaw({"image", "rm", "absent", "app"})), "there is no image 'absent'");
  EXPECT_THAT(names(), ElementsAre("default"));

  const std::vector<std::pair<Argv, std::string>> cases{
      {{"image"}, "import, build, ls or rm"},
      {{"image", "pull"}, "'image pull'"},
      {{"image", "ls", "app"}, "too many"},
      {{"image", "rm"}, "needs a name"},
      {{"image", "rm", "default"}, "part of the installation"},
      {{"image", "rm", "../names"}, "no image"},
      {{"image", "import", tar}, "a source and a name"},
      {{"image", "import", tar, "default"}, "choose another"},
      {{"image", "import", tar, "../up"}, "cannot name an image"},
      {{"image", "import", tar, digest}, "cannot name an image"},
      {{"image", "import", "absent:1", "app"}, "put docker:// in front"},
      {{"image", "import", "-q", "oci:" + files_.path(), "app"}, "index.json"},
      {{"image", "import", "-q", "--size-limit", "1K", tar, "app"}, "limit of 1K"},
      {{"image", "import", "--size-limit", "5", tar, "app"}, "--size-limit"},
      {{"run", "--image", "app", "--", "true"}, "there is no image 'app'"}};
  for (const auto& [words, cause] : cases) expect_refusal(run_program(thaw(words)), cause);
  expect_refusal(run_program({built("bin/thaw-packer")}), "by hand");
}

TEST_F(StoredImages, VerifyFindsAChangedByteThatAnImportMends) {
  const auto image = add("one", "contents");
  EXPECT_EQ(verify(locations_).back().text(), "intact     image      " + image.digest);
  fs::permissions(file_of(image), fs::perms::owner_write, fs::perm_options::add);
  write_all(open_file(file_of(image), O_WRONLY).get(), "x");
  EXPECT_EQ(verify(locations_).back().verdict, Inspection::Verdict::kDamaged);
  add("one", "contents");
  EXPECT_EQ(verify(locations_).back().verdict, Inspection::Verdict::kIntact);
}

TEST_F(StoredImages, AFolderThatOthersCanWriteIsRefused) {
  add("one", "contents");
  fs::permissions(home_ / "images", fs::perms::all);
  EXPECT_THAT(error_of([&] { digest_for("one"); }), HasSubstr("chmod"));
}

}  // namespace
}  // namespace thaw::test
