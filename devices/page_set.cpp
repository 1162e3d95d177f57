#include "devices/page_set.h"

namespace thaw {

PageSet::Chunk PageSet::part_of(PageRun run, std::uint64_t chunk_start) {
  const auto first = std::max<std::uint64_t>(run.first, chunk_start);
  const auto end = std::min(run.end(), chunk_start + kChunkPages);
  return ~Chunk{} >> (kChunkPages - (end - first)) << (first - chunk_start);
}

bool PageSet::contains(std::uint64_t page) const {
  const auto chunk = chunks_.find(round_down(page, kChunkPages));
  return chunk != chunks_.end() && chunk->second[page % kChunkPages];
}

PageRuns PageSet::runs() const {
  PageRuns runs;
  for (const auto& [start, chunk] : chunks_) {
    for (std::uint64_t bit = 0; bit < kChunkPages; ++bit) {
      if (chunk[bit]) extend(runs, PageRun::between(start + bit, start + bit + 1));
    }
  }
  return runs;
}

void PageSet::insert(PageRun run) {
  for (auto start = round_down(run.first, kChunkPages); start < run.end(); start += kChunkPages) {
    chunks_[start] |= part_of(run, start);
  }
}

bool PageSet::erase(PageRun run) {
  bool found = false;
  auto chunk = chunks_.lower_bound(round_down(run.first, kChunkPages));
  while (chunk != chunks_.end() && chunk->first < run.end()) {
    const auto present = chunk->second & part_of(run, chunk->first);
    found = found || present.any();
    chunk->second ^= present;
    chunk = chunk->second.none() ? chunks_.erase(chunk) : std::next(chunk);
  }
  return found;
}

}  // namespace thaw
