#pragma once

#include <functional>
#include <string>

#include "base/unique_fd.h"
#include "guest/protocol.h"
#include "sandbox/exec/guest_files.h"

namespace thaw {

// Whether each step of a path is a plain name.
bool stays_within(std::string_view path);

// A host folder that takes what a guest has named. No link is followed on the way, whether the guest made it or it was
// there before, and what has the name already is replaced rather than written through.
class Destination {
 public:
  // Makes the folder, and those above it.
  explicit Destination(std::string path);

  const std::string& path() const { return path_; }

  // Each makes the folders above the entry. They throw FileError for a name that cannot be used, with EINVAL for a path
  // that leads out.
  void add_folder(const exec::Entry& entry) const;
  void add_link(const exec::Entry& entry) const;
  // The file appears whole, and only if `fill` returns true.
  bool add_file(const exec::Entry& entry, const std::function<bool(int file)>& fill) const;

 private:
  struct Parent {
    UniqueFd folder;
    std::string name;
  };
  Parent open_parent(const std::string& path) const;
  void make_folder(int parent, const std::string& name, std::uint32_t mode, const std::string& path) const;
  void require(long result, const std::string& path) const;

  std::string path_;
  UniqueFd root_;
  mutable std::size_t folders_made_ = 0;
};

// As thaw/sandbox.h describes them.

void copy_in(const GuestFiles& guest, const std::string& from, const std::string& to);
// Throws once more than `room` has come: a guest can make a file of any size out of nothing.
void copy_out(const GuestFiles& guest, const std::string& from, const std::string& to, std::uint64_t room);

}  // namespace thaw
