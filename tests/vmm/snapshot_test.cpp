#include "vmm/snapshot.h"

#include <sys/stat.h>

#include "base/codec.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "vmm/ram_files.h"

namespace thaw::test {
namespace {

constexpr std::uint64_t kRamBytes = 64 * kMiB;

std::string state_file() {
  const auto file = memory_file();
  write_state(file.get(), {.memory_bytes = kRamBytes, .tsc_khz = 2'000'000, .vcpus = {VcpuState{}}});
  return contents_of(file.get());
}

std::string refusal(const std::string& bytes) {
  return error_of([&] { read_state(memory_file(bytes).get()); });
}

TEST(State, ComesBackAsWritten) { EXPECT_EQ(read_state(memory_file(state_file()).get()).tsc_khz, 2'000'000U); }

TEST(State, AnyChangedByteIsNoticed) {
  const auto bytes = state_file();
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    auto changed = bytes;
    changed[at] ^= 1;
    EXPECT_THROW(read_state(memory_file(changed).get()), RequestError) << at;
  }
}

TEST(State, EachRefusalNamesItsCause) {
  auto bytes = state_file();
  EXPECT_THAT(refusal(""), HasSubstr("truncated"));
  EXPECT_THAT(refusal(bytes.substr(0, 100)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(std::string(100, 'x')), HasSubstr("no snapshot state"));
  EXPECT_THAT(refusal(bytes + 'x'), HasSubstr("damaged"));
  bytes[8] = 99;
  EXPECT_THAT(refusal(bytes), HasSubstr("format 99"));
}

TEST(State, ListsOfPagesAreCheckedBeforeAnySumOfThem) {
  for (const auto list : {&MachineState::extents, &MachineState::changed_pages, &MachineState::scratch_blocks}) {
    for (const auto& runs : {PageRuns{{1, 0}}, PageRuns{{2, 1}, {1, 1}}, PageRuns{{0, ~0U}}}) {
      MachineState state{.memory_bytes = kRamBytes, .vcpus = {VcpuState{}}};
      state.*list = runs;
      const auto file = memory_file();
      write_state(file.get(), state);
      EXPECT_THAT(refusal(contents_of(file.get())), HasSubstr("a list of pages"));
    }
  }
}

class SavedRam : public ::testing::Test {
 protected:
  SavedRam() {
    const Ram original{kRamBytes, false};
    original.bytes()[kPageSize + 7] = std::byte{1};
    original.bytes()[3 * kPageSize] = std::byte{0};
    original.bytes().back() = std::byte{2};
    extents_ = save_whole(original, file_.get());
  }

  UniqueFd file_ = memory_file();
  PageRuns extents_;
};

TEST_F(SavedRam, PagesOfZerosTakeNoSpace) {
  struct stat status{};
  ASSERT_EQ(::fstat(file_.get(), &status), 0);
  EXPECT_EQ(status.st_size, kRamBytes);
  EXPECT_EQ(status.st_blocks * 512, 2 * kPageSize);
  EXPECT_EQ(extents_, (PageRuns{{0, 512}, {kRamBytes / kPageSize - 512, 512}}));
}

TEST_F(SavedRam, ClonesSeeNothingOfEachOther) {
  const Ram one{kRamBytes, {file_.get(), extents_}}, other{kRamBytes, {file_.get(), extents_}};
  one.bytes()[kPageSize + 7] = one.bytes()[kMiB] = std::byte{9};
  EXPECT_EQ(other.bytes()[kPageSize + 7], std::byte{1});
  EXPECT_EQ(other.bytes()[kMiB], std::byte{0});
  EXPECT_EQ(contents_of(file_.get())[kPageSize + 7], 1);
}

TEST_F(SavedRam, ACloneSavesWhatItNeverTouched) {
  const Ram clone{kRamBytes, {file_.get(), extents_}};
  clone.bytes()[kMiB] = std::byte{3};
  const auto second = memory_file();
  const Ram again{kRamBytes, {second.get(), save_whole(clone, second.get())}};
  EXPECT_EQ(again.bytes()[kPageSize + 7], std::byte{1});
  EXPECT_EQ(again.bytes()[kMiB], std::byte{3});
  EXPECT_EQ(again.bytes().back(), std::byte{2});
}

TEST_F(SavedRam, AWorkingSetTellsReadsFromWrites) {
  const Ram probe{kRamBytes, {file_.get(), extents_}};
  EXPECT_EQ(probe.bytes().back(), std::byte{2});
  probe.bytes()[kPageSize] = std::byte{5};
  const auto list = memory_file();
  write_working_set(list.get(), probe.touched());
  const auto pages = read_working_set(list.get());
  EXPECT_EQ(pages.written, (PageRuns{{1, 1}}));
  EXPECT_EQ(pages.read, (PageRuns{{kRamBytes / kPageSize - 1, 1}}));
}

TEST(WorkingSet, OnlyARegionThatIsNeverWrittenIsShared) {
  const auto file = memory_file(std::string(6 * kMiB, 'x'));
  const Ram probe{6 * kMiB, {file.get(), {{0, 1536}}}};
  probe.advise({0, 1024}, MADV_POPULATE_READ);
  probe.bytes()[kMiB] = std::byte{1};
  EXPECT_THAT(probe.touched().shared,
              ::testing::AllOf(::testing::Contains(PageRun{512, 512}), Not(::testing::Contains(PageRun{0, 512}))));
}

TEST_F(SavedRam, NothingIsMappedOutsideRamOrTheFile) {
  EXPECT_THROW(Ram(kRamBytes, {file_.get(), {{kRamBytes / kPageSize, 1}}}), RequestError);
  EXPECT_THROW(Ram(kRamBytes, {file_.get(), {{~0U, 2}}}), RequestError);
  EXPECT_THROW(Ram(2 * kRamBytes, {file_.get(), extents_}), RequestError);
}

}  // namespace
}  // namespace thaw::test
