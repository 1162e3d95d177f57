#include "vmm/ram.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/io.h"

namespace thaw {
namespace {

constexpr std::uint64_t kHugePage = 2 * kMiB;
constexpr std::uint32_t kRegionPages = kHugePage / kPageSize;

// Finding out whether a region is one huge page costs about as much as mapping this many small ones.
constexpr unsigned kWorthSharing = 8;

// Each extent costs a mapping at every restore, so nearby ones are joined.
constexpr std::uint32_t kExtentGap = 8 * kMiB / kPageSize;

// An entry of /proc/self/pagemap.
struct PageFacts {
  bool mapped() const { return (bits >> 62) != 0; }  // Present, or swapped out.
  bool from_file() const { return (bits >> 61 & 1) != 0; }
  std::uint64_t bits;
};

// KVM maps a huge page only where the host's address and the guest's agree in their low bits.
std::span<std::byte> aligned_part(std::span<std::byte> bytes, std::uint64_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  return bytes.subspan(round_up(address, kHugePage) - address, size);
}

long faults_so_far() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

bool is_zero(std::span<const std::byte> page) {
  return page.front() == std::byte{0} && std::memcmp(page.data(), page.data() + 1, page.size() - 1) == 0;
}

}  // namespace

Ram::Ram(std::uint64_t size, bool huge_pages)
    : mapping_{Mapping::anonymous(size + kHugePage)}, bytes_{aligned_part(mapping_.bytes(), size)} {
  ::madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
  ::madvise(bytes_.data(), bytes_.size(), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

// A clone touches little, and should not pay for 2 MiB each time. The file's large holes stay anonymous: a write
// there clears one page, where the file would have one cleared and copied.
Ram::Ram(std::uint64_t size, int file, const PageRuns& extents) : Ram{size, false} {
  check_runs(extents, size);
  if (const auto found = file_size(file); found != size) {
    throw BadInput{"the snapshot's memory file has ", found, " bytes instead of ", size};
  }
  extents_ = extents;
  for (const auto& extent : extents_) {
    const auto part = extent.in(bytes_);
    if (::mmap(part.data(), part.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
               static_cast<off_t>(extent.offset())) == MAP_FAILED) {
      throw_errno("mapping the snapshot's memory");
    }
    advise(extent, MADV_DONTDUMP);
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

void Ram::visit_pages(const auto& visit) const {
  const auto pagemap = open_file("/proc/self/pagemap", O_RDONLY);
  const auto base = reinterpret_cast<std::uintptr_t>(bytes_.data()) / kPageSize;
  const auto pages = static_cast<std::uint32_t>(bytes_.size() / kPageSize);
  std::array<PageFacts, 2048> buffer{};
  for (std::uint32_t page = 0; page < pages;) {
    const auto batch = std::span{buffer}.first(std::min<std::size_t>(buffer.size(), pages - page));
    read_at(pagemap.get(), std::as_writable_bytes(batch), (base + page) * sizeof(PageFacts));
    for (const auto facts : batch) visit(PageRun{.first = page++, .count = 1}, facts);
  }
}

PageRuns Ram::save(int file) const {
  PageRuns data;
  auto extent = extents_.begin();
  visit_pages([&](PageRun page, PageFacts facts) {
    if (extent != extents_.end() && extent->end() <= page.first) ++extent;
    const bool in_extent = extent != extents_.end() && extent->first <= page.first;
    if ((facts.mapped() || in_extent) && !is_zero(page.in(bytes_))) extend(data, page);
  });
  check(::ftruncate(file, static_cast<off_t>(bytes_.size())), "sizing the snapshot's memory file");
  PageRuns extents;
  for (const auto& run : data) {
    write_at(file, run.in(bytes_), run.offset());
    // In whole regions, which can be huge pages.
    const auto first = std::max(round_down(run.first, kRegionPages), extents.empty() ? 0 : extents.back().end());
    const auto end = std::min(round_up(run.end(), kRegionPages), bytes_.size() / kPageSize);
    if (end > first)
      extend(extents, {static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(end - first)}, kExtentGap);
  }
  return extents;
}

WorkingSet Ram::touched() const {
  WorkingSet pages;
  unsigned read = 0, written = 0;
  visit_pages([&](PageRun page, PageFacts facts) {
    if (facts.mapped()) {
      extend(facts.from_file() ? pages.read : pages.written, page);
      ++(facts.from_file() ? read : written);
    }
    if (page.end() % kRegionPages != 0) return;
    if (read >= kWorthSharing && written == 0) pages.shared.push_back({page.first + 1 - kRegionPages, kRegionPages});
    read = written = 0;
  });
  return pages;
}

void Ram::gather() {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE.
  fault_watcher_.reset();
  for (const auto& extent : extents_) {
    advise(extent, MADV_HUGEPAGE);
    // One at a time, since a region that is all hole would end the whole call.
    for (auto first = round_up(extent.first, kRegionPages); first + kRegionPages <= extent.end();
         first += kRegionPages) {
      advise({static_cast<std::uint32_t>(first), kRegionPages}, kCollapse);
    }
  }
}

// If the first page's fault has brought the last page too, it took no second one.
bool Ram::map_as_one(PageRun region) const {
  advise({region.first, 1}, MADV_POPULATE_READ);
  const auto before = faults_so_far();
  advise({region.first + region.count - 1, 1}, MADV_POPULATE_READ);
  return faults_so_far() == before;
}

bool Ram::is_cached(PageRun pages) const {
  unsigned char facts = 1;
  ::mincore(pages.in(bytes_).data(), kPageSize, &facts);
  return (facts & 1) != 0;
}

}  // namespace thaw
