#include "vmm/snapshot.h"

#include "base/codec.h"
#include "base/io.h"
#include "base/sealed_file.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

constexpr FileFormat kStateFormat{.magic = "thawsnap", .name = "snapshot state", .version = 1};
constexpr FileFormat kWorkingSetFormat{.magic = "thawwset", .name = "working set", .version = 1};

}  // namespace

void check_shape(std::uint64_t cpus, std::uint64_t memory_bytes) {
  if (cpus == 0 || cpus > monitor::kMaxCpus) throw RequestError{"--cpus must be from 1 to ", monitor::kMaxCpus};
  if (memory_bytes < monitor::kMinMemory || memory_bytes > monitor::kMaxMemory ||
      memory_bytes % monitor::kMemoryStep != 0) {
    throw RequestError{"--memory must be whole megabytes from ", format_size(monitor::kMinMemory), " to ",
                       format_size(monitor::kMaxMemory)};
  }
}

void check_changes(const MachineState& state, int changes_file) {
  const auto listed = bytes_in(state.changed_pages) + bytes_in(state.scratch_blocks);
  if (changes_file < 0) {
    if (listed != 0) throw RequestError{"the snapshot needs its changes file; give --changes"};
  } else if (const auto found = file_size(changes_file); found != listed) {
    throw RequestError{"the snapshot's changes file has ", found, " bytes instead of ", listed};
  }
}

StoredBlocks saved_scratch_blocks(const MachineState& state, int changes_file) {
  const auto& disks = state.board.disks;
  const auto disk = std::ranges::find(disks, DiskKind::kScratch, [](const auto& saved) { return saved.shape.kind; });
  if (disk == disks.end()) {
    if (!state.scratch_blocks.empty()) throw RequestError{"the snapshot lists blocks of a scratch disk, but has none"};
    return {};
  }
  auto file = state.scratch_blocks.empty() ? UniqueFd{} : duplicate(changes_file);
  return StoredBlocks::packed(disk->shape.bytes, state.scratch_blocks, std::move(file), bytes_in(state.changed_pages));
}

void write_state(int file, const MachineState& state) { write_sealed(file, kStateFormat, encode(state)); }

MachineState read_state(int file) {
  auto state = read_encoded<MachineState>(file, kStateFormat);
  check_shape(state.vcpus.size(), state.memory_bytes);
  // The changes file is judged by these lists' sums, which an empty or a vast run could bring to zero.
  check_runs(state.extents, state.memory_bytes, "memory");
  check_runs(state.changed_pages, state.memory_bytes, "memory");
  check_runs(state.scratch_blocks, StoredBlocks::kMaxBytes, "scratch disk");
  return state;
}

void write_working_set(int file, const WorkingSet& pages) { write_sealed(file, kWorkingSetFormat, encode(pages)); }

WorkingSet read_working_set(int file) { return read_encoded<WorkingSet>(file, kWorkingSetFormat); }

}  // namespace thaw
