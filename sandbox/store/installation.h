#pragma once

#include <string>

#include "base/unique_fd.h"
#include "thaw/sandbox.h"

namespace thaw {

// A file that guests are made from.
struct Asset {
  std::string path;
  UniqueFd file;
  // Names the contents: by the digest in `<path>.sha256`, or, if that is missing or older, by reading them all.
  std::string digest;
};

// Throws HostError unless the home, and this folder in it, are the user's and closed to others' writes. Whoever can
// put a snapshot there chooses the guest that gets the user's files and secrets. Either may be missing.
void require_private(const std::string& home, const std::string& folder);

// Finds thaw's programs, its guest files and its state. Each call throws HostError, with the remedy.
class Installation {
 public:
  explicit Installation(const Locations& locations);

  std::string monitor() const { return program("thaw-vmm", "the monitor"); }
  std::string keeper() const { return program("thaw-keeper", "the keeper"); }
  std::string packer() const { return program("thaw-packer", "the packer"); }
  std::string proxy() const { return program("thaw-proxy", "the proxy"); }
  Asset kernel() const { return shared("vmlinux", "the guest kernel"); }
  Asset initrd() const { return shared("initrd", "the guest's init"); }
  Asset image(const std::string& name) const;  // Or by its digest.

  const std::string& home() const { return home_; }
  Locations locations() const { return {prefix_, home_}; }  // Both absolute.
  // Makes a folder in the home, private to this user, and returns its path.
  std::string make_state_folder(const std::string& name) const;
  // For files without a name, which last only as long as they are open.
  std::string scratch_folder() const { return make_state_folder("scratch"); }

 private:
  std::string program(std::string_view name, std::string_view what) const;
  Asset shared(const std::string& name, std::string_view what) const;

  std::string prefix_, home_;
};

}  // namespace thaw
