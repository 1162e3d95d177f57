#pragma once

#include <memory>
#include <vector>

#include "base/text.h"
#include "tests/support/files.h"
#include "tests/support/loopback.h"
#include "tests/support/matchers.h"
#include "tests/support/tar.h"
#include "thaw/image.h"

namespace thaw::test {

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
 public:
  // As "base". It has no interpreter to warm up, so its templates are quick to build.
  static void import_busybox(const Images& images);

 protected:
  Image import(const std::string& source, const ImportOptions& options = {}) const {
    return images_.import(source, "made", options);
  }
  Image import_layers(const std::vector<std::vector<Member>>& layers) const;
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
