#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/unique_fd.h"
#include "devices/pages.h"
#include "devices/storage.h"

namespace thaw {

// The size of a scratch disk, and what it holds at the start of a run. A block is a page. The file is only read.
class StoredBlocks {
 public:
  static constexpr std::uint64_t kMaxBytes = 1024 * kGiB;

  StoredBlocks() = default;  // Of no disk.

  // These throw RequestError.
  static StoredBlocks of_image(UniqueFd sparse_file);
  // The runs lie back to back in `file`, from `offset` on. Without runs, it need not be open.
  static StoredBlocks packed(std::uint64_t disk_bytes, PageRuns runs, UniqueFd file, std::uint64_t offset);

  std::uint64_t disk_bytes() const { return disk_bytes_; }
  int file() const { return file_.get(); }
  const PageRuns& runs() const { return runs_; }

  PageRuns within(PageRun blocks) const;
  std::optional<std::uint64_t> offset_of(std::uint64_t block) const;

 private:
  StoredBlocks(std::uint64_t disk_bytes, UniqueFd file);
  PageRuns::const_iterator first_past(std::uint64_t block) const;

  std::uint64_t disk_bytes_ = 0;
  UniqueFd file_;
  PageRuns runs_;
  std::vector<std::uint64_t> offsets_;  // Of each run, in the file.
};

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
