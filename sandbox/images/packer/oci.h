#pragma once

#include <optional>

#include "sandbox/images/packer/stream.h"
#include "sandbox/images/packer/tree.h"
#include "thaw/image.h"

namespace thaw::images {

// Files that hold images as layers: an OCI layout, what `docker save` writes, or what skopeo calls `dir`.
struct Container {
  struct File {
    Stream stream;
    std::uint64_t size = 0;
  };
  std::function<std::optional<File>(const std::string& path)> open;
};

Container container_in(int folder);
Container container_in(Tree& archive);

// Or else the files are a root themselves.
bool holds_images(const Container& container);

// Adds the layers of the image for linux/amd64 that has the tag, or of the only one, and checks their digests.
ImageSettings add_image(Tree& tree, const Container& container, const std::string& tag, ByteBudget& budget,
                        Progress& progress);

}  // namespace thaw::images
