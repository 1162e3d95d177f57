#pragma once

#include <cstdint>

#include "base/mapping.h"
#include "base/unique_fd.h"
#include "vmm/page_runs.h"

namespace thaw {

// The pages that a guest touched after a restore, as a guess at those that the next clone will.
struct WorkingSet {
  PageRuns read, written;
  void fields(auto& codec) { codec(read, written); }
};

// The guest's RAM on the host, and its file in a snapshot: a flat copy, with holes for pages of zeros.
class Ram {
 public:
  Ram(std::uint64_t size, bool huge_pages);

  // A private mapping of `file`, whose data lies within `extents`. The file must not change while this lives.
  // Throws BadInput.
  Ram(std::uint64_t size, int file, const PageRuns& extents);

  std::span<std::byte> bytes() const { return bytes_; }

  const PageRuns& extents() const { return extents_; }

  // Puts a private mapping of `file` in place of `pages`, which lie above all that are mapped already.
  void map_file(PageRun pages, int file, std::uint64_t offset);

  // Writes to an empty file, and returns its extents.
  PageRuns save(int file) const;

  // Keeps the kernel from mapping a faulting page's neighbours too, where it can (Linux 6.7 and later).
  void fault_singly();
  WorkingSet touched() const;

  // Takes in bulk the faults that the guest would take one by one. Throws BadInput.
  void populate(const WorkingSet& pages, bool copy_ahead) const;

 private:
  void visit_pages(const auto& visit) const;

  Mapping mapping_;
  std::span<std::byte> bytes_;
  PageRuns extents_;  // What files back.
  UniqueFd fault_watcher_;
};

}  // namespace thaw
