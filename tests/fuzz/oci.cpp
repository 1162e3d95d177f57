#include "sandbox/images/packer/oci.h"

#include <sys/socket.h>

#include "base/sha256.h"
#include "base/socket.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/trees.h"
#include "tests/support/tar.h"

// An image from a hostile registry or archive. Its digests are mostly right, whatever they are digests of.
namespace thaw::fuzz {
namespace {

using Files = std::map<std::string, std::string>;

std::string any_layer(Input& in) {
  using test::Member;
  std::vector<Member> members;
  for (auto count = in.below(5); count > 0; --count) {
    const auto type = in.pick({Member::kFolder, Member::kFile, Member::kFolder, Member::kLink, Member::kFile,
                               Member::kPipe, Member::kDevice, Member::kHardLink});
    auto path = any_path(in);
    members.push_back(
        {std::move(path), type == Member::kFile ? in.text(20) : any_path(in), type, in.spoil(0755U), in.spoil(0U)});
  }
  return in.damage(tar_of(members));
}

// Mostly `good`, and else JSON of another type.
std::string any_json(Input& in, const std::string& good) {
  return in.rarely() ? in.pick({"null", "[]", "{}", "7", "\"\"", "[[]]", "[{}]", "[null]", "true"}) : good;
}

std::string member(Input& in, const char* key, const std::string& value) {
  return concat('"', key, "\":", any_json(in, value));
}

// Returns its digest, as JSON.
std::string store(Input& in, Files& files, const std::string& bytes) {
  const auto digest = Sha256{bytes}.digest();
  files["blobs/sha256/" + digest.substr(digest.find(':') + 1)] = in.damage(bytes);
  return in.damage('"' + digest + '"');
}

std::string descriptor(Input& in, Files& files, const std::string& bytes) {
  auto text = '{' + member(in, "digest", store(in, files, bytes));
  text += ',' + member(in, "platform", in.rarely() ? R"({"architecture":"arm64"})" : R"({"os":"linux"})");
  text += ',' + member(in, "annotations", R"({"org.opencontainers.image.ref.name":"latest"})");
  return any_json(in, text + '}');
}

Files any_container(Input& in) {
  Files files;
  std::vector<std::string> layers, digests, paths;
  for (auto count = in.below(3); count > 0; --count) {
    const auto tar = any_layer(in), path = concat(count, "/layer.tar");
    layers.push_back(descriptor(in, files, tar));
    digests.push_back(any_json(in, '"' + Sha256{tar}.digest() + '"'));
    paths.push_back(any_json(in, '"' + path + '"'));
    files[path] = tar;
  }
  const auto list = [](const auto& items) { return '[' + joined(items, ",") + ']'; };
  auto settings = '{' + member(in, "Env", R"(["A=b","C"])");
  settings += ',' + member(in, "User", "\"app\"") + '}';
  auto config = '{' + member(in, "config", settings);
  config = in.damage(config + ',' + member(in, "rootfs", '{' + member(in, "diff_ids", list(digests)) + '}') + '}');
  if (in.flag()) {
    files["config.json"] = config;
    auto entry = '{' + member(in, "Config", "\"config.json\"");
    entry += ',' + member(in, "RepoTags", R"(["a:latest"])");
    files["manifest.json"] = in.damage(any_json(in, '[' + entry + ',' + member(in, "Layers", list(paths)) + "}]"));
    return files;
  }
  auto index = '{' + member(in, "config", descriptor(in, files, config));
  index += ',' + member(in, "layers", list(layers)) + '}';
  for (auto depth = in.rarely() ? 1 + in.below(6) : 1; depth > 0; --depth) {
    index = any_json(in, '{' + member(in, "manifests", '[' + descriptor(in, files, in.damage(index)) + ']') + '}');
  }
  files["index.json"] = in.damage(index);
  return files;
}

}  // namespace

unsigned oci(std::string_view bytes) {
  using images::Container;
  Input in{bytes};
  const auto files = any_container(in);
  const Container container{[&](const std::string& path) -> std::optional<Container::File> {
    const auto found = files.find(path);
    if (found == files.end()) return std::nullopt;
    return Container::File{images::stream_of(found->second), found->second.size()};
  }};
  const SocketPair reports{SOCK_SEQPACKET};
  images::Progress progress{reports.ours.get()};
  images::ByteBudget budget{kMostImageBytes};
  return pack_and_read_back([&](images::Tree& tree) {
    images::holds_images(container);
    images::add_image(tree, container, in.rarely() ? in.pick({"latest", "a", "b"}) : "", budget, progress);
  });
}

}  // namespace thaw::fuzz
