#include <fcntl.h>

#include <tuple>

#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "vmm/snapshot.h"

// What the first release stored. If one of these fails, mend the code: users have such files.
namespace thaw::test {
namespace {

using ::testing::FieldsAre;

UniqueFd fixture(const std::string& name) {
  return open_file(checked_out("tests/fixtures/v1/home/saved/kept/" + name), O_RDONLY);
}

MachineState state() { return read_state(fixture("state").get()); }

TEST(Version1, StateOfTheMachine) {
  const auto machine = state();
  EXPECT_EQ(machine.memory_bytes, 32 * kMiB);
  EXPECT_EQ(machine.extents, (PageRuns{{0, 2}}));
  EXPECT_EQ(machine.changed_pages, (PageRuns{{3, 1}}));
  EXPECT_EQ(machine.scratch_blocks, (PageRuns{{4, 1}}));
  EXPECT_EQ(machine.cpuid.at(0).eax, 0x806f8U);
  EXPECT_EQ(machine.tsc_khz, 2'500'000U);
  EXPECT_EQ(machine.clock_ns, 123'456'789U);
}

TEST(Version1, StateOfACpu) {
  const auto cpu = state().vcpus.at(0);
  EXPECT_EQ(cpu.run_state.mp_state, 3U);
  EXPECT_EQ(cpu.registers.rip, 0x1001U);
  EXPECT_EQ(cpu.special.cr3, 0x2000U);
  EXPECT_EQ(cpu.xsave, "xsave");
  EXPECT_EQ(cpu.xcrs.nr_xcrs, 1U);
  EXPECT_EQ(cpu.debug.dr7, 0x400U);
  EXPECT_EQ(cpu.lapic.regs[32], 5);
  EXPECT_THAT(cpu.msrs.at(0), FieldsAre(0x10, 0, 6));
  EXPECT_EQ(cpu.events.nmi.masked, 1);
}

TEST(Version1, StateOfTheDevices) {
  const auto board = state().board;
  const auto& pins = board.ioapic;
  EXPECT_THAT(std::tuple(pins.select, pins.id, pins.pending, pins.routes[5]), FieldsAre(1, 2, 3, 0x21));
  EXPECT_THAT(board.serial, FieldsAre(1, 2, 3, 4, 5, 6, true, "typed"));
  EXPECT_EQ(board.vsock.next_host_port, 10U);
  EXPECT_THAT(board.vsock.channel.value(), FieldsAre(VsockPorts{11, 12}, FieldsAre(13, 14, 15, 16, 17)));
  EXPECT_EQ(board.vsock.to_reset, (std::vector<VsockPorts>{{18, 19}}));
  EXPECT_THAT(board.vsock_transport, FieldsAre(15, 1, 2, 3, 4, 1ULL << 32, ::testing::SizeIs(1)));
  EXPECT_THAT(board.vsock_transport.queues.at(0),
              FieldsAre(FieldsAre(64, GuestAddr{0x3000}, GuestAddr{0x4000}, GuestAddr{0x5000}), true, 7));
  EXPECT_EQ(board.disks.at(0).shape, (Storage::Shape{DiskKind::kReadOnly, 512}));
  EXPECT_EQ(board.disks.at(0).transport.status, 11U);
  EXPECT_EQ(board.disks.at(1).shape, (Storage::Shape{DiskKind::kScratch, kMiB}));
}

TEST(Version1, MemoryAndChanges) {
  const auto machine = state();
  const auto memory = memory_file(contents_of(fixture("memory").get())), changes = fixture("changes");
  ASSERT_EQ(::ftruncate(memory.get(), 32 * kMiB), 0);  // A checkout keeps no holes.
  check_changes(machine, changes.get());
  const Ram ram{machine.memory_bytes, {memory.get(), machine.extents}, {changes.get(), machine.changed_pages}};
  const auto text_in = [&](std::size_t page) { return reinterpret_cast<const char*>(&ram.bytes()[page * kPageSize]); };
  EXPECT_STREQ(text_in(1), "the template's memory");
  EXPECT_STREQ(text_in(3), "a page of RAM");
  const auto block = saved_scratch_blocks(machine, changes.get()).offset_of(4).value();
  EXPECT_STREQ(&contents_of(changes.get()).at(block), "a block of the disk");
}

TEST(Version1, WorkingSet) {
  const auto pages = read_working_set(fixture("working-set").get());
  EXPECT_EQ(pages.read, (PageRuns{{1, 2}}));
  EXPECT_EQ(pages.written, (PageRuns{{3, 4}}));
  EXPECT_EQ(pages.shared, (PageRuns{{512, 512}}));
}

}  // namespace
}  // namespace thaw::test
