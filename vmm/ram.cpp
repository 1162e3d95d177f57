#include "vmm/ram.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/io.h"

namespace thaw {
namespace {

constexpr std::uint64_t kHugePage = 2 * kMiB;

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

bool is_zero(std::span<const std::byte> page) {
  return page.front() == std::byte{0} && std::memcmp(page.data(), page.data() + 1, page.size() - 1) == 0;
}

}  // namespace

Ram::Ram(std::uint64_t size)
    : mapping_{Mapping::anonymous(size + kHugePage)}, bytes_{aligned_part(mapping_.bytes(), size)} {
  ::madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
  ::madvise(bytes_.data(), bytes_.size(), MADV_HUGEPAGE);
}

// The large holes stay anonymous: a write there clears one page, where the file would have one cleared and copied.
Ram::Ram(std::uint64_t size, int file, PageRuns extents)
    : mapping_{Mapping::anonymous(size + kHugePage)},
      bytes_{aligned_part(mapping_.bytes(), size)},
      extents_{std::move(extents)} {
  check_runs(extents_, size);
  if (const auto found = file_size(file); found != size) {
    throw BadInput{"the snapshot's memory file has ", found, " bytes instead of ", size};
  }
  for (const auto& extent : extents_) {
    const auto part = extent.in(bytes_);
    if (::mmap(part.data(), part.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
               static_cast<off_t>(extent.offset())) == MAP_FAILED) {
      throw_errno("mapping the snapshot's memory");
    }
  }
  ::madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
  // A clone touches little, and should not pay for 2 MiB each time.
  ::madvise(bytes_.data(), bytes_.size(), MADV_NOHUGEPAGE);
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
    extend(extents, run, kExtentGap);
  }
  return extents;
}

WorkingSet Ram::touched() const {
  WorkingSet pages;
  visit_pages([&](PageRun page, PageFacts facts) {
    if (facts.mapped()) extend(facts.from_file() ? pages.read : pages.written, page);
  });
  return pages;
}

// Only advice: a page that is left out is faulted in when the guest needs it.
void Ram::populate(const WorkingSet& pages) const {
  const auto advise = [this](const PageRuns& runs, int advice) {
    check_runs(runs, bytes_.size());
    for (const auto& run : runs) ::madvise(run.in(bytes_).data(), run.in(bytes_).size(), advice);
  };
  advise(pages.written, MADV_POPULATE_WRITE);
  advise(pages.read, MADV_POPULATE_READ);
}

}  // namespace thaw
