#pragma once

#include <bitset>
#include <cstdint>
#include <map>

#include "devices/page_runs.h"

namespace thaw {

// A bitmap of which only the parts in use exist. A list of runs would let a guest that writes every other page
// take far more of the host's memory.
class PageSet {
 public:
  bool contains(std::uint64_t page) const;
  PageRuns runs() const;

  void insert(PageRun run);
  // Returns whether any of the pages was there.
  bool erase(PageRun run);

 private:
  static constexpr std::uint64_t kChunkPages = 1024;
  using Chunk = std::bitset<kChunkPages>;

  static Chunk part_of(PageRun run, std::uint64_t chunk_start);

  std::map<std::uint64_t, Chunk> chunks_;  // By their first page.
};

}  // namespace thaw
