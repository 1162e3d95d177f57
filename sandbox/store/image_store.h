#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/temp_folder.h"
#include "sandbox/store/installation.h"
#include "thaw/image.h"

namespace thaw::images {

// Imported images on disk. Each is the file `images/sha256/<digits>`, and each name a link to one in `images/names`.
// Changes take turns under `images.lock`. Each is one rename or removal, so a reader needs no lock.
class ImageStore {
 public:
  // A work folder with an empty image in it. It is removed with this object, and not collected before.
  class Draft {
   public:
    // Throws BadInput for a name that cannot be given.
    Draft(const ImageStore& store, std::string name);

    const std::string& folder() const { return folder_.path(); }
    int image() const { return image_.get(); }
    Image commit(const std::string& digest) const;

   private:
    Draft(const ImageStore& store, std::string name, UniqueFd turn);

    const ImageStore& store_;
    std::string name_;
    TempFolder folder_;
    UniqueFd in_use_, image_;
  };

  explicit ImageStore(Installation installation);  // Throws BadInput unless its folder is private.

  std::map<std::string, std::string> names() const;  // With their digests.
  std::vector<std::string> digests() const;

  bool has_name(const std::string& name) const { return !target_of(name).empty(); }

  // These take a name, a digest or a unique start of one, and throw BadInput.
  Asset open(const std::string& name) const;
  void remove(const std::string& name) const;

  // Images without a name, and the remains of interrupted imports. Returns the bytes freed.
  std::uint64_t collect_garbage() const;

 private:
  std::string path(std::string_view part, std::string_view name = {}) const;
  std::string path_of_digest(std::string_view digest) const;
  std::string digest_of(const std::string& name) const;
  std::string target_of(const std::string& name) const;
  UniqueFd take_turn() const;

  Installation installation_;
};

// Whether `text` is `digest`, or enough of its start.
bool stands_for(std::string_view text, std::string_view digest);

}  // namespace thaw::images
