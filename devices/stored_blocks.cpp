#include "devices/stored_blocks.h"

#include "base/error.h"
#include "base/io.h"

namespace thaw {
namespace {

// The next data or hole, or `size` if there is none.
std::uint64_t seek(int file, std::uint64_t from, int what, std::uint64_t size) {
  const auto found = ::lseek(file, static_cast<off_t>(from), what);
  if (found < 0 && errno == ENXIO) return size;
  return std::min(static_cast<std::uint64_t>(check(found, "looking for the scratch image's data")), size);
}

}  // namespace

StoredBlocks::StoredBlocks(std::uint64_t disk_bytes, UniqueFd file) : disk_bytes_{disk_bytes}, file_{std::move(file)} {
  if (disk_bytes == 0 || disk_bytes > kMaxBytes || disk_bytes % kPageSize != 0) {
    throw RequestError{"a scratch disk cannot have ", disk_bytes, " bytes; give it whole blocks of 4K, up to ",
                       format_size(kMaxBytes)};
  }
}

StoredBlocks StoredBlocks::of_image(UniqueFd sparse_file) {
  const int file = sparse_file.get();
  const auto size = file_size(file);
  StoredBlocks stored{size, std::move(sparse_file)};
  for (auto data = seek(file, 0, SEEK_DATA, size); data < size;) {
    const auto hole = round_up(seek(file, data, SEEK_HOLE, size), kPageSize);
    extend(stored.runs_, PageRun::between(data / kPageSize, hole / kPageSize));
    data = seek(file, hole, SEEK_DATA, size);
  }
  for (const auto& run : stored.runs_) stored.offsets_.push_back(run.offset());
  return stored;
}

StoredBlocks StoredBlocks::packed(std::uint64_t disk_bytes, PageRuns runs, UniqueFd file, std::uint64_t offset) {
  StoredBlocks stored{disk_bytes, std::move(file)};
  check_runs(runs, disk_bytes, "scratch disk");
  stored.runs_ = std::move(runs);
  for (const auto& run : stored.runs_) stored.offsets_.push_back(std::exchange(offset, offset + run.bytes()));
  return stored;
}

// The first run that ends after `block`.
PageRuns::const_iterator StoredBlocks::first_past(std::uint64_t block) const {
  return std::ranges::upper_bound(runs_, block, {}, &PageRun::end);
}

PageRuns StoredBlocks::within(PageRun blocks) const {
  PageRuns found;
  for (auto run = first_past(blocks.first); run != runs_.end() && run->first < blocks.end(); ++run) {
    found.push_back(PageRun::between(std::max(run->first, blocks.first), std::min(run->end(), blocks.end())));
  }
  return found;
}

std::optional<std::uint64_t> StoredBlocks::offset_of(std::uint64_t block) const {
  const auto run = first_past(block);
  if (run == runs_.end() || run->first > block) return std::nullopt;
  return offsets_[static_cast<std::size_t>(run - runs_.begin())] + (block - run->first) * kPageSize;
}

}  // namespace thaw
