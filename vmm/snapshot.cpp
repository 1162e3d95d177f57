#include "vmm/snapshot.h"

#include "base/codec.h"
#include "base/sealed_file.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

constexpr FileFormat kStateFormat{.magic = "thawsnap", .name = "snapshot state", .version = 1};
constexpr FileFormat kWorkingSetFormat{.magic = "thawwset", .name = "working set", .version = 1};

}  // namespace

void check_shape(std::uint64_t cpus, std::uint64_t memory_bytes) {
  if (cpus == 0 || cpus > monitor::kMaxCpus) throw BadInput{"--cpus must be from 1 to ", monitor::kMaxCpus};
  if (memory_bytes < monitor::kMinMemory || memory_bytes > monitor::kMaxMemory ||
      memory_bytes % monitor::kMemoryStep != 0) {
    throw BadInput{"--memory must be whole megabytes from ", format_size(monitor::kMinMemory), " to ",
                   format_size(monitor::kMaxMemory)};
  }
}

void write_state(int file, const MachineState& state) { write_sealed(file, kStateFormat, encode(state)); }

MachineState read_state(int file) {
  auto state = decode<MachineState>(read_sealed(file, kStateFormat));
  check_shape(state.vcpus.size(), state.memory_bytes);
  return state;
}

void write_working_set(int file, const WorkingSet& pages) { write_sealed(file, kWorkingSetFormat, encode(pages)); }

WorkingSet read_working_set(int file) { return decode<WorkingSet>(read_sealed(file, kWorkingSetFormat)); }

}  // namespace thaw
