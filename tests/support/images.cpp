#include "tests/support/images.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>

#include "base/units.h"
#include "sandbox/model/masker.h"

namespace thaw::test {
namespace {

using Json = nlohmann::json;

std::string digits_of(const std::string& digest) { return digest.substr(digest.find(':') + 1); }

}  // namespace

std::string printed_by(const Argv& argv, std::string_view input) {
  auto ran = run_program(argv, input);
  if (ran.code != 0) throw std::logic_error{concat(argv.front(), " failed: ", ran.err)};
  return std::move(ran.out);
}

Layout::Layout(const std::vector<ImageRecipe>& images) {
  const auto store = [&](const char* type, const std::string& bytes) {
    const auto digest = digest_of(bytes);
    add("blobs/sha256/" + digits_of(digest), bytes);
    return Json{{"mediaType", concat("application/vnd.oci.image.", type)}, {"digest", digest}, {"size", bytes.size()}};
  };
  auto manifests = Json::array();
  for (const auto& image : images) {
    auto layers = Json::array(), digests = Json::array();
    for (const auto& tar : image.layers) {
      layers.push_back(store("layer.v1.tar", tar));
      digests.push_back(layers.back()["digest"]);
    }
    const Json config{{"architecture", image.architecture},
                      {"os", "linux"},
                      {"config", {{"Env", image.env}, {"User", image.user}, {"WorkingDir", image.workdir}}},
                      {"rootfs", {{"type", "layers"}, {"diff_ids", digests}}}};
    const Json manifest{{"schemaVersion", 2}, {"config", store("config.v1+json", config.dump())}, {"layers", layers}};
    auto entry = store("manifest.v1+json", manifest.dump());
    entry["annotations"]["org.opencontainers.image.ref.name"] = image.tag;
    entry["platform"] = {{"architecture", image.architecture}, {"os", "linux"}};
    manifests.push_back(entry);
  }
  add("index.json", Json{{"schemaVersion", 2}, {"manifests", manifests}}.dump());
  add("oci-layout", R"({"imageLayoutVersion": "1.0.0"})");
}

std::string Layout::path_of_layer(const std::string& tar) const {
  return *this / ("blobs/sha256/" + digits_of(digest_of(tar)));
}

Registry::Registry() {
  const Json settings{{"version", "0.1"},
                      {"log", {{"accesslog", {{"disabled", true}}}}},
                      {"storage", {{"filesystem", {{"rootdirectory", folder_ / "data"}}}}},
                      {"http", {{"addr", address_}}}};
  const auto log = folder_.add("log", "");
  server_ = std::make_unique<Program>(Argv{"sh", "-c", R"(exec "$0" serve "$1" >"$2" 2>&1)",
                                           built("tests/tools/docker-registry"),
                                           folder_.add("settings.yml", settings.dump()), log});
  if (!eventually([&] { return read_file(log, kMiB).find("listening on") != std::string::npos; })) {
    throw std::logic_error{"the registry did not start: " + read_file(log, kMiB)};
  }
}

std::string Registry::push(const Layout& layout, const std::string& name, const std::string& format) const {
  printed_by(
      {"skopeo", "copy", "--dest-tls-verify=false", "--format=" + format, "oci:" + layout.path(), reference(name)});
  return reference(name);
}

Image ImageTest::import_layers(const std::vector<std::vector<Member>>& layers) const {
  ImageRecipe recipe;
  for (const auto& members : layers) recipe.layers.push_back(tar_of(members));
  return import(Layout{{recipe}}.path());
}

void ImageTest::import_busybox(const Images& images) {
  std::vector<Member> members{{"bin/busybox", read_file(built("tests/tools/busybox"), 16 * kMiB)},
                              {"etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:7:8::/app:/bin/sh\n"},
                              {"old/file", "1"},
                              {"gone", "1"},
                              {"app", "", Member::kFolder, 0755, 7, 8},
                              {"app/file", "/word", Member::kLink}};
  for (const char* name : {"awk", "cat", "grep", "httpd", "id", "ln", "ls", "mkdir", "nproc", "rm", "sh", "sleep",
                           "stat", "sync", "taskset", "true", "wget"}) {
    members.push_back({concat("bin/", name), "busybox", Member::kLink});
  }
  images.import(TempFolder{}.add("base.tar", tar_of(members)), "base");
}

std::string ImageTest::file_of(const Image& image) const {
  return home_ / ("images/sha256/" + digits_of(image.digest));
}

std::unique_ptr<TempFolder> unpack_erofs(const std::string& path) {
  auto root = std::make_unique<TempFolder>();
  printed_by({"fsck.erofs", "--extract=" + root->path(), "--no-preserve", "--overwrite", path});
  return root;
}

std::string ImageTest::inode_of(const Image& image, const std::string& path) const {
  return printed_by({"env", "TZ=UTC", "dump.erofs", "--path=" + path, file_of(image)});
}

std::string ImageTest::refusal_of(const std::string& source, const ImportOptions& options) const {
  const auto stored = [&] { return list_folder(home_ / "images/sha256"); };
  const auto before = stored();
  auto error = error_of([&] { images_.import(source, "refused", options); });
  EXPECT_EQ(stored(), before) << error;
  EXPECT_THAT(list_folder(home_ / "images/names"), Not(::testing::Contains("refused")));
  EXPECT_THAT(list_folder(home_ / "images/drafts"), IsEmpty());
  return error;
}

std::string ImageTest::refusal_of_layer(const std::vector<Member>& members) const {
  return refusal_of(Layout{{{.layers = {tar_of(members)}}}}.path());
}

Argv ImageTest::thaw(const Argv& words) const {
  Argv argv{"env", "THAW_HOME=" + home_.path(), built("bin/thaw")};
  argv.insert(argv.end(), words.begin(), words.end());
  return argv;
}

}  // namespace thaw::test
