#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/unique_fd.h"
#include "devices/page_runs.h"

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

}  // namespace thaw
