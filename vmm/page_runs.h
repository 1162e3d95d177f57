#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/units.h"

namespace thaw {

// Consecutive pages of RAM, counted from its start and without the hole.
struct PageRun {
  std::uint32_t first = 0, count = 0;

  std::uint64_t end() const { return std::uint64_t{first} + count; }
  std::uint64_t offset() const { return first * kPageSize; }
  std::span<std::byte> in(std::span<std::byte> ram) const { return ram.subspan(offset(), count * kPageSize); }
  bool operator==(const PageRun&) const = default;
  void fields(auto& codec) { codec(first, count); }
};

// Ascending, and apart.
using PageRuns = std::vector<PageRun>;

// Adds `run` at the end, joining it to the last if at most `gap` pages lie between them.
inline void extend(PageRuns& runs, PageRun run, std::uint32_t gap = 0) {
  if (!runs.empty() && run.first - runs.back().end() <= gap) {
    runs.back().count = static_cast<std::uint32_t>(run.end() - runs.back().first);
  } else {
    runs.push_back(run);
  }
}

inline void check_runs(const PageRuns& runs, std::uint64_t memory_bytes) {
  std::uint64_t end = 0;
  for (const auto& run : runs) {
    if (run.count == 0 || run.first < end || run.end() > memory_bytes / kPageSize) {
      throw BadInput{"a list of pages does not fit the snapshot's memory"};
    }
    end = run.end();
  }
}

}  // namespace thaw
