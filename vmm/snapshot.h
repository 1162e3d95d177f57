#pragma once

#include <cstdint>
#include <vector>

#include "vmm/board.h"
#include "vmm/kvm/vcpu_state.h"
#include "vmm/kvm/vm.h"
#include "vmm/ram.h"

namespace thaw {

// All of a machine but its memory. A new field, at any depth, goes in `codec.since`, with a new version of the format.
struct MachineState {
  std::uint64_t memory_bytes = 0;
  PageRuns extents;                        // Where the memory file has data.
  PageRuns changed_pages, scratch_blocks;  // What the changes file holds, in this order.
  Cpuid cpuid;
  std::uint32_t tsc_khz = 0;
  std::uint64_t clock_ns = 0;
  std::vector<VcpuState> vcpus;
  BoardState board;
  void fields(auto& codec) {
    codec(memory_bytes, extents, changed_pages, scratch_blocks, cpuid, tsc_khz, clock_ns, vcpus, board);
  }
};

// Throws RequestError for a machine that we do not build.
void check_shape(std::uint64_t cpus, std::uint64_t memory_bytes);

// Throws RequestError unless the file is as long as the state says. Where that lists nothing, it need not be open.
void check_changes(const MachineState& state, int changes_file);

// The scratch disk as it was saved, with a descriptor of its own. Throws RequestError.
StoredBlocks saved_scratch_blocks(const MachineState& state, int changes_file);

// The readers throw RequestError.
void write_state(int file, const MachineState& state);
MachineState read_state(int file);
void write_working_set(int file, const WorkingSet& pages);
WorkingSet read_working_set(int file);

}  // namespace thaw
