#pragma once

#include <memory>
#include <vector>

#include "base/text.h"
#include "tests/support/files.h"
#include "tests/support/loopback.h"
#include "tests/support/matchers.h"
#include "thaw/image.h"

namespace thaw::test {

// Of a tar file. It is written as it is given, however wrong.
struct Member {
  enum Type : char { kFile = '0', kHardLink = '1', kLink = '2', kDevice = '3', kFolder = '5', kPipe = '6' };
  std::string path;
  std::string contents;  // Or a link's target.
  Type type = kFile;
  unsigned mode = 0755, uid = 0, gid = 0;
};
constexpr int kMemberTime = 1'700'000'000;

std::string tar_of(const std::vector<Member>& members);

// What a program, which must succeed, prints.
std::string printed_by(const Argv& argv, std::string_view input = {});

struct ImageRecipe {
  std::vector<std::string> layers;  // Tar files.
  std::vector<std::string> env;
  std::string user, workdir;
  std::string architecture = "amd64", tag = "latest";
};

// An OCI layout, in a folder.
class Layout : public TempFolder {
 public:
  explicit Layout(const std::vector<ImageRecipe>& images);
  std::string path_of_layer(const std::string& tar) const;
};

// Debian's docker-registry, on loopback.
class Registry {
 public:
  Registry();
  std::string reference(const std::string& name) const { return "docker://" + address_ + '/' + name; }
  // Returns the reference.
  std::string push(const Layout& layout, const std::string& name, const std::string& format = "v2s2") const;

 private:
  TempFolder folder_;
  std::string address_ = SilentServer{}.address();
  std::unique_ptr<Program> server_;
};

// With erofs-utils, which share no code with the packer.
std::unique_ptr<TempFolder> unpack_erofs(const std::string& path);

// A home of its own.
class ImageTest : public ::testing::Test {
 protected:
  Image import(const std::string& source, const ImportOptions& options = {}) const {
    return images_.import(source, "made", options);
  }
  Image import_layers(const std::vector<std::vector<Member>>& layers) const;
  // As "base". It has no interpreter to warm up, so its templates are quick to build.
  static void import_busybox(const Images& images);
  void import_busybox() const { import_busybox(images_); }
  std::string file_of(const Image& image) const;
  std::unique_ptr<TempFolder> unpack(const Image& image) const { return unpack_erofs(file_of(image)); }
  std::string inode_of(const Image& image, const std::string& path) const;

  // Also checks that nothing is left of the import.
  std::string refusal_of(const std::string& source, const ImportOptions& options = {}) const;
  std::string refusal_of_layer(const std::vector<Member>& members) const;

  Argv thaw(const Argv& words) const;

  TempFolder home_, files_;
  Locations locations_{.prefix = built(""), .home = home_.path()};
  Images images_{locations_};
};

}  // namespace thaw::test
