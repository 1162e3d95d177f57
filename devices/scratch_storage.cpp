#include "devices/scratch_storage.h"

#include <fcntl.h>

#include "base/io.h"
#include "base/mapping.h"

namespace thaw {
namespace {

static_assert(Storage::Shape{.kind = DiskKind::kScratch}.block_size() == kPageSize);

constexpr std::uint64_t kCopyBlocks = 64;

PageRun blocks_at(std::uint64_t offset, std::uint64_t size) {
  return PageRun::between(offset / kPageSize, (offset + size) / kPageSize);
}

}  // namespace

ScratchStorage::ScratchStorage(UniqueFd file, StoredBlocks stored)
    : file_{std::move(file)}, stored_{std::move(stored)} {
  char byte = 0;
  if (check(::pread(file_.get(), &byte, 1, 0), "reading the scratch file") != 0) {
    throw RequestError{"the scratch file is not empty; give an empty one, since it is written over"};
  }
}

ScratchStorage::Stretch ScratchStorage::locate(std::uint64_t block) const {
  const auto blocks = PageRun::between(block, block + 1);
  if (written_.contains(block)) return {blocks, file_.get(), blocks.offset()};
  const auto offset = stored_.offset_of(block);
  if (offset && !discarded_.contains(block)) return {blocks, stored_.file(), *offset};
  return {blocks};
}

// Neighbours on the disk that are in the same file are neighbours there too.
ScratchStorage::Stretch ScratchStorage::first_stretch(std::uint64_t first, std::uint64_t end) const {
  auto stretch = locate(first);
  while (stretch.blocks.end() < end && locate(stretch.blocks.end()).file == stretch.file) ++stretch.blocks.count;
  return stretch;
}

bool ScratchStorage::read(std::uint64_t offset, Writer& data) const {
  const auto wanted = blocks_at(offset, data.size());
  for (std::uint64_t block = wanted.first; block < wanted.end();) {
    const auto stretch = first_stretch(block, wanted.end());
    if (stretch.file == kZeros) {
      data.write_zeros(stretch.blocks.bytes());
    } else if (!data.fill_from(stretch.file, stretch.offset, stretch.blocks.bytes())) {
      return false;
    }
    block = stretch.blocks.end();
  }
  return true;
}

bool ScratchStorage::write(std::uint64_t offset, Reader& data) {
  const auto blocks = blocks_at(offset, data.size());
  if (!data.drain_to(file_.get(), offset)) return false;
  written_.insert(blocks);
  return true;
}

void ScratchStorage::discard(std::uint64_t offset, std::uint64_t size) {
  const auto blocks = blocks_at(offset, size);
  for (const auto& run : stored_.within(blocks)) discarded_.insert(run);
  if (!written_.erase(blocks)) return;
  // The hole only gives space back, so it does no harm if it cannot be made.
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
}

PageRuns ScratchStorage::save(int file, std::uint64_t offset) const {
  const auto buffer = Mapping::anonymous(kCopyBlocks * kPageSize);
  std::uint64_t held = 0;
  const auto write_out = [&] {
    write_at(file, buffer.bytes().first(held), offset);
    offset += std::exchange(held, 0);
  };

  PageRuns saved;
  for (const auto& run : united(stored_.runs(), written_.runs())) {
    for (std::uint64_t block = run.first; block < run.end();) {
      const auto stretch = first_stretch(block, std::min(run.end(), block + kCopyBlocks - held / kPageSize));
      block = stretch.blocks.end();
      if (stretch.file == kZeros) continue;
      read_at(stretch.file, buffer.bytes().subspan(held, stretch.blocks.bytes()), stretch.offset);
      extend(saved, stretch.blocks);
      held += stretch.blocks.bytes();
      if (held == buffer.bytes().size()) write_out();
    }
  }
  write_out();
  return saved;
}

}  // namespace thaw
