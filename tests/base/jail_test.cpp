#include <elf.h>
#include <fcntl.h>

#include <csignal>
#include <cstring>

#include "base/child_process.h"
#include "base/jail/cgroup.h"
#include "base/text.h"
#include "base/units.h"
#include "sandbox/vm/host_memory.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "tests/support/program.h"

// The parts of the jail that need no KVM.
namespace thaw::test {
namespace {

// A user's service, as systemd lays it out.
class FakeHost : public ::testing::Test {
 protected:
  FakeHost() {
    root_.add("proc/self/cgroup", "1:name=systemd:/other\n0::/slice/service\n");
    root_.add("proc/meminfo", "MemTotal:        4194304 kB\nMemFree:  1 kB\nMemAvailable:    1048576 kB\n");
    set("cgroup.controllers", "cpu memory pids\n");
    set("cgroup.subtree_control", "cpuset cpu io memory pids\n");
    set("slice/cgroup.subtree_control", "cpuset memory pids\n");
    set("slice/service/cgroup.subtree_control", "");
    set("slice/service/memory.max", "max\n");
    set("slice/service/cpu.max", "max 100000\n");
    set("slice/service/cpuset.cpus", "\n");
  }
  void set(const std::string& file, std::string_view text) const { root_.add("sys/fs/cgroup/" + file, text); }
  std::string parent() const { return jail::find_cgroup_parent(root_.path()).substr(root_.path().size()); }
  std::string refusal() const {
    return error_of([&] { require_memory_for_a_sandbox(root_.path()); });
  }

  TempFolder root_;
};

TEST_F(FakeHost, TheParentIsTheNearestCgroupWithAllControllers) {
  EXPECT_EQ(parent(), "/sys/fs/cgroup");
  set("slice/cgroup.subtree_control", "cpu memory pids\n");
  EXPECT_EQ(parent(), "/sys/fs/cgroup/slice");
}

TEST_F(FakeHost, AMonitorNeverLeavesItsCallersLimits) {
  for (const auto& [file, limit] : {std::pair{"memory.max", "4096\n"},
                                    {"memory.high", "4096\n"},
                                    {"cpu.max", "5000 100000\n"},
                                    {"cpuset.cpus", "0\n"}}) {
    set("slice/cgroup.subtree_control", "");
    set(concat("slice/", file), limit);
    EXPECT_EQ(parent(), "/sys/fs/cgroup/slice") << file;
    EXPECT_EQ(read_file(root_ / "sys/fs/cgroup/slice/cgroup.subtree_control", kKiB), "+cpu +memory +pids");
    set(concat("slice/", file), "");
  }
}

TEST(CgroupParent, AHostWithVersion1HasNone) {
  const TempFolder root;
  root.add("proc/self/cgroup", "4:memory:/\n");
  EXPECT_THAT(error_of([&] { jail::find_cgroup_parent(root.path()); }), HasSubstr("no cgroup v2"));
}

TEST_F(FakeHost, ANewSandboxNeedsASixteenthOfMemoryToBeAvailable) {
  EXPECT_EQ(refusal(), "(nothing was thrown)");
  root_.add("proc/meminfo", "MemTotal:        4194304 kB\nMemAvailable:     204800 kB\n");
  EXPECT_THAT(refusal(), HasSubstr("short of memory, with 200M available and 256M kept"));
}

TEST_F(FakeHost, ACgroupsPageCacheCountsAsAvailable) {
  set("slice/memory.max", concat(160 * kMiB, '\n'));
  set("slice/memory.current", concat(159 * kMiB, '\n'));
  EXPECT_THAT(refusal(), HasSubstr("with 1M available and 10M kept"));
  set("slice/memory.stat", concat("anon 1\ninactive_file ", 20 * kMiB, "\nactive_file ", 10 * kMiB, '\n'));
  EXPECT_EQ(host_memory(root_.path()).available, 31 * kMiB);
}

TEST(ChildProcess, GetsNothingButItsArguments) {
  const UniqueFd leaked{::open("/", O_PATH)};
  const Pipe pipe;
  std::signal(SIGPIPE, SIG_IGN);
  const ChildProcess child{"/bin/cat", {{"/proc/self/fd/", pipe.read_end.get()}}};
  ASSERT_TRUE(eventually([&] { return proc_link(child.pid(), "fd/4").starts_with("pipe:"); }));
  EXPECT_THAT(list_folder(concat("/proc/", child.pid(), "/fd")), ElementsAre("0", "1", "2", "3", "4"));
  EXPECT_EQ(proc_link(child.pid(), "fd/2"), "/dev/null");
  EXPECT_EQ(proc_file(child.pid(), "environ"), "");
  const auto status = proc_file(child.pid(), "status");
  for (const char* signals : {"SigBlk:", "SigIgn:"}) EXPECT_THAT(field_in(status, signals), EndsWith("0000000"));
}

TEST(ChildProcess, AProgramThatIsMissingIsNamed) {
  EXPECT_THAT(error_of([] { const ChildProcess child{"/absent", {}}; }),
              HasSubstr("cannot start '/absent': No such file"));
  EXPECT_THAT(error_of([] { start_detached("/absent", {}); }), HasSubstr("cannot start '/absent': No such file"));
}

TEST(Hardening, TheMonitorIsRelocatableWithNothingBothWritableAndExecutable) {
  const auto program = read_file(built("bin/thaw-vmm"), kGiB);
  Elf64_Ehdr header{};
  std::memcpy(&header, program.data(), sizeof header);
  EXPECT_EQ(header.e_type, ET_DYN);
  std::vector<Elf64_Phdr> segments(header.e_phnum);
  std::memcpy(segments.data(), program.data() + header.e_phoff, segments.size() * sizeof(Elf64_Phdr));
  for (const auto& segment : segments) EXPECT_NE(segment.p_flags & (PF_W | PF_X), Elf64_Word{PF_W | PF_X});
  for (const auto type : std::array<Elf64_Word, 2>{PT_GNU_RELRO, PT_GNU_STACK}) {
    EXPECT_EQ(std::ranges::count(segments, type, &Elf64_Phdr::p_type), 1);
  }
}

}  // namespace
}  // namespace thaw::test
