#pragma once

#include <cstdint>

#include "base/mapping.h"
#include "base/unique_fd.h"
#include "vmm/page_runs.h"

namespace thaw {

// The pages that a guest touched after a restore, as a guess at those that the next clone will.
struct WorkingSet {
  PageRuns read, written;
  PageRuns shared;  // Regions of 2 MiB, much read and never written: mostly the kernel's code.
  void fields(auto& codec) { codec(read, written, shared); }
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

  // Writes to an empty file, and returns its extents.
  PageRuns save(int file) const;

  // Keeps the kernel from mapping a faulting page's neighbours too, where it can (Linux 6.7 and later).
  void fault_singly();
  WorkingSet touched() const;

  // Has the host's cache hold the file in huge pages, where it can: on tmpfs, from Linux 6.1.
  void gather();
  // Maps a region for reading, and returns whether a single huge page did that.
  bool map_as_one(PageRun region) const;

  bool is_cached(PageRun pages) const;  // Judged by the first.
  void advise(PageRun pages, int advice) const { ::madvise(pages.in(bytes_).data(), pages.count * kPageSize, advice); }

 private:
  void visit_pages(const auto& visit) const;

  Mapping mapping_;
  std::span<std::byte> bytes_;
  PageRuns extents_;  // What files back.
  UniqueFd fault_watcher_;
};

}  // namespace thaw
