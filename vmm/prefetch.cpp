#include "vmm/prefetch.h"

#include <algorithm>

namespace thaw {
namespace {

// All reads are asked for at once, and nothing around them, where each fault would wait for a read of its own.
void read_from_disk(const Ram& ram, const WorkingSet& pages) {
  for (const auto* runs : {&pages.written, &pages.read}) {
    for (const auto& run : *runs) ram.advise(run, MADV_WILLNEED);
  }
}

}  // namespace

void prefetch(const Ram& ram, const Vcpu& vcpu, const WorkingSet& pages, const Techniques& techniques) {
  for (const auto* runs : {&pages.read, &pages.written, &pages.shared}) check_runs(*runs, ram.bytes().size(), "memory");
  const auto& samples = pages.written.empty() ? pages.read : pages.written;
  if (!samples.empty() && !ram.copy_from_cache(samples[samples.size() / 2])) read_from_disk(ram, pages);

  if (!techniques.share_huge) {
    for (const auto& extent : ram.file_backed()) ram.advise(extent, MADV_NOHUGEPAGE);
  }

  bool can_map_ahead = techniques.map_ahead;
  const auto map_ahead = [&](PageRun run) {
    return can_map_ahead = can_map_ahead && vcpu.map_ahead(GuestMemory::address_of(run.offset()), run.bytes());
  };

  for (const auto& run : pages.written)
    ram.advise(run, techniques.copy_ahead ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
  PageRuns whole;
  for (const auto& region : pages.shared) {
    if (techniques.share_huge && ram.map_as_one(region)) map_ahead(whole.emplace_back(region));
  }
  // Fewer runs are fewer system calls.
  for (const auto& run : united(pages.read, pages.written)) {
    const auto covers = [&](PageRun region) { return region.first <= run.first && run.end() <= region.end(); };
    // Mapping ahead takes the host's read faults as it goes.
    if (std::ranges::none_of(whole, covers) && !map_ahead(run)) ram.advise(run, MADV_POPULATE_READ);
  }
}

}  // namespace thaw
