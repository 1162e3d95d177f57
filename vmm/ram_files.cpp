#include "vmm/ram_files.h"

#include <utility>

#include "base/io.h"
#include "base/zeros.h"
#include "vmm/pagemap.h"

namespace thaw {
namespace {

// Each run costs a mapping at every restore, so nearby ones are joined. A gap between extents is a hole and costs
// nothing, but one between changes is written out: a mapping takes about as long as writing two pages.
constexpr std::uint32_t kExtentGap = 8 * kMiB / kPageSize;
constexpr std::uint32_t kChangeGap = 2;

PageRuns pages_with_data(const Ram& ram) {
  PageRuns data;
  for (const auto& run : united(ram.file_backed(), mapped_pages(ram.bytes()).own)) {
    for (PageRun page{run.first, 1}; page.first < run.end(); ++page.first) {
      if (!is_zero(page.in(ram.bytes()))) extend(data, page);
    }
  }
  return data;
}

}  // namespace

PageRuns save_whole(const Ram& ram, int memory_file) {
  const auto bytes = ram.bytes();
  check(::ftruncate(memory_file, static_cast<off_t>(bytes.size())), "sizing the snapshot's memory file");
  PageRuns extents;
  for (const auto& run : pages_with_data(ram)) {
    write_at(memory_file, run.in(bytes), run.offset());
    // In whole regions, which can be huge pages.
    const auto end = std::min(round_up(run.end(), Ram::kRegionPages), bytes.size() / kPageSize);
    extend(extents, PageRun::between(round_down(run.first, Ram::kRegionPages), end), kExtentGap);
  }
  return extents;
}

PageRuns save_changes(const Ram& ram, int changes_file) {
  if (!ram.is_restored())
    throw RequestError{"a machine that booted has no memory file to differ from; take a snapshot"};
  auto runs = joined_down_to(united(ram.changes(), mapped_pages(ram.bytes()).own, kChangeGap), Ram::kMaxChangedRuns);
  std::uint64_t offset = 0;
  for (const auto& run : runs) write_at(changes_file, run.in(ram.bytes()), std::exchange(offset, offset + run.bytes()));
  return runs;
}

}  // namespace thaw
