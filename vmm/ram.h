#pragma once

#include <cstdint>

#include "base/mapping.h"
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
  explicit Ram(std::uint64_t size);

  // A private mapping of `file`, whose data lies within `extents`. The file must not change while this lives.
  // Throws BadInput.
  Ram(std::uint64_t size, int file, PageRuns extents);

  std::span<std::byte> bytes() const { return bytes_; }

  // Writes to an empty file, and returns its extents.
  PageRuns save(int file) const;

  WorkingSet touched() const;

  // Takes in bulk the faults that the guest would take one by one. Throws BadInput.
  void populate(const WorkingSet& pages) const;

 private:
  void visit_pages(const auto& visit) const;

  Mapping mapping_;
  std::span<std::byte> bytes_;
  PageRuns extents_;
};

}  // namespace thaw
