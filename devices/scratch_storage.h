#pragma once

#include <cstdint>

#include "devices/page_set.h"
#include "devices/storage.h"
#include "devices/stored_blocks.h"

namespace thaw {

// A copy-on-write disk over stored blocks. What the guest writes goes to a temporary file, at its own offset.
class ScratchStorage final : public Storage {
 public:
  // Throws RequestError unless the file is empty.
  ScratchStorage(UniqueFd file, StoredBlocks stored);

  Shape shape() const override { return {.kind = DiskKind::kScratch, .bytes = stored_.disk_bytes()}; }
  bool read(std::uint64_t offset, Writer& data) const override;
  bool write(std::uint64_t offset, Reader& data) override;
  bool flush() override { return true; }
  void discard(std::uint64_t offset, std::uint64_t size) override;

  // Writes each block that the disk holds to `file`, back to back from `offset` on, and returns which they are.
  PageRuns save(int file, std::uint64_t offset) const;

 private:
  static constexpr int kZeros = -1;

  // Blocks that lie one after another in one file.
  struct Stretch {
    PageRun blocks;
    int file = kZeros;
    std::uint64_t offset = 0;
  };

  Stretch locate(std::uint64_t block) const;
  Stretch first_stretch(std::uint64_t first, std::uint64_t end) const;

  UniqueFd file_;
  StoredBlocks stored_;
  PageSet written_;
  PageSet discarded_;  // Only of the stored blocks, so that discarding a whole disk costs no memory.
};

}  // namespace thaw
