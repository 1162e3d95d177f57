#include "vmm/ram.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <utility>

#include "base/io.h"
#include "vmm/linux_api.h"
#include "vmm/pagemap.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

constexpr std::uint64_t kHugePage = Ram::kRegionPages * kPageSize;
static_assert(kHugePage == monitor::kRegionBytes);

// Finding out whether a region is one huge page costs about as much as mapping this many small ones.
constexpr unsigned kWorthSharing = 8;

// KVM maps a huge page only where the host's address and the guest's agree in their low bits.
std::span<std::byte> aligned_part(std::span<std::byte> bytes, std::uint64_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  return bytes.subspan(round_up(address, kHugePage) - address, size);
}

rusage usage_so_far() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage;
}

long faults_so_far() {
  const auto usage = usage_so_far();
  return usage.ru_minflt + usage.ru_majflt;
}

// How many of the pages lie in each region. A last, partial region is counted too.
std::vector<unsigned> count_by_region(const PageRuns& runs, std::uint64_t memory_bytes) {
  std::vector<unsigned> counts(round_up(memory_bytes, kHugePage) / kHugePage);
  for (const auto& run : runs) {
    for (auto page = run.first; page < run.end(); ++page) ++counts[page / Ram::kRegionPages];
  }
  return counts;
}

// Each run costs a mapping at every restore, so nearby ones are joined. A gap between extents is a hole, but one
// between changes is written out: a mapping takes about as long as writing two pages.
constexpr std::uint32_t kExtentGap = monitor::kMappedGapBytes / kPageSize;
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

Ram::Ram(std::uint64_t size, bool huge_pages)
    : mapping_{Mapping::anonymous(size + kHugePage)}, bytes_{aligned_part(mapping_.bytes(), size)} {
  ::madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
  ::madvise(bytes_.data(), bytes_.size(), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

// A clone touches little, and should not pay for 2 MiB each time. The file's large holes stay anonymous: a write
// there clears one page, where the file would have one cleared and copied.
Ram::Ram(std::uint64_t size, FilePages memory, FilePages changes) : Ram{size, false} {
  check_runs(memory.runs, size, "memory");
  check_runs(changes.runs, size, "memory");
  if (const auto found = file_size(memory.file); found != size) {
    throw RequestError{"the snapshot's memory file has ", found, " bytes instead of ", size};
  }
  if (changes.runs.size() > kMaxChangedRuns) throw RequestError{"the snapshot lists too many runs of changed pages"};
  if (!changes.runs.empty() && file_size(changes.file) < bytes_in(changes.runs)) {
    throw RequestError{"the snapshot's changes file is truncated"};
  }
  is_restored_ = true;
  extents_ = std::move(memory.runs);
  changes_ = std::move(changes.runs);

  for (const auto& extent : extents_) map(extent, memory.file, extent.offset());
  std::uint64_t offset = 0;
  for (const auto& run : changes_) map(run, changes.file, std::exchange(offset, offset + run.bytes()));
  ::madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
}

void Ram::map(PageRun pages, int file, std::uint64_t offset) {
  if (::mmap(pages.in(bytes_).data(), pages.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
             file, static_cast<off_t>(offset)) == MAP_FAILED) {
    throw_errno("mapping the snapshot's memory");
  }
}

// Registering for write protection has that effect, though no page is ever protected.
void Ram::fault_singly() {
  ::madvise(bytes_.data(), bytes_.size(), MADV_NOHUGEPAGE);
  constexpr std::uint64_t kAnyKindOfFile = 1 << 15;  // UFFD_FEATURE_WP_ASYNC.
  fault_watcher_.reset(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)));
  uffdio_api api{.api = UFFD_API, .features = kAnyKindOfFile};
  uffdio_register range{.range = {reinterpret_cast<std::uintptr_t>(bytes_.data()), bytes_.size()},
                        .mode = UFFDIO_REGISTER_MODE_WP};
  if (::ioctl(fault_watcher_.get(), UFFDIO_API, &api) == 0) ::ioctl(fault_watcher_.get(), UFFDIO_REGISTER, &range);
}

WorkingSet Ram::touched() const {
  auto mapped = mapped_pages(bytes_);
  WorkingSet pages{.read = std::move(mapped.from_file), .written = std::move(mapped.own)};
  const auto read = count_by_region(pages.read, bytes_.size()), written = count_by_region(pages.written, bytes_.size());
  for (std::uint32_t region = 0; region < bytes_.size() / kHugePage; ++region) {
    if (read[region] >= kWorthSharing && written[region] == 0) {
      pages.shared.push_back({region * kRegionPages, kRegionPages});
    }
  }
  return pages;
}

void Ram::gather() {
  fault_watcher_.reset();
  for (const auto& extent : extents_) {
    advise(extent, MADV_HUGEPAGE);
    // One at a time, since a region that is all hole would end the whole call.
    for (auto first = round_up(extent.first, kRegionPages); first + kRegionPages <= extent.end();
         first += kRegionPages) {
      advise({static_cast<std::uint32_t>(first), kRegionPages}, kMadviseCollapse);
    }
  }
}

// If the first page's fault has brought the last page too, it took no second one.
bool Ram::map_as_one(PageRun region) const {
  const auto change = std::ranges::upper_bound(changes_, region.first, {}, &PageRun::end);
  if (change != changes_.end() && change->first < region.end()) return false;
  advise({region.first, 1}, MADV_POPULATE_READ);
  const auto before = faults_so_far();
  advise({region.first + region.count - 1, 1}, MADV_POPULATE_READ);
  return faults_so_far() == before;
}

// `mincore` would tell only the file's owner, which a jailed monitor is not.
bool Ram::copy_from_cache(PageRun pages) const {
  const auto before = usage_so_far().ru_majflt;
  advise({pages.first, 1}, MADV_POPULATE_WRITE);
  return usage_so_far().ru_majflt == before;
}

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
