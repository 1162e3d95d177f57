#include <elf.h>

#include <csignal>
#include <cstring>

#include "base/timeline.h"
#include "base/units.h"
#include "tests/kvm/support.h"
#include "tests/support/program.h"
#include "thaw/live.h"

// Guests that no longer keep any limit themselves, so that the host has to.
namespace thaw::test {
namespace {

constexpr const char* kLogToConsole = "echo '<0>last message' >/dev/kmsg; echo started; ";
constexpr const char* kHoldTheInit = "perl -e 'syscall(101, 16, 1, 0, 0); waitpid(1, 0); ";  // PTRACE_ATTACH.

// The timeout, the guest's grace of 5 s, the monitor's of 1 s, and some for a busy host.
constexpr auto kBound = 2s + 6s + 6s;

Result run_as_root(Sandbox& sandbox, const std::string& script, std::chrono::milliseconds timeout = 2s) {
  output_in(sandbox, shell("perl -e 1"));  // Loading it must not take the time.
  const auto began = Clock::now();
  auto result = sandbox.run({.argv = {"sh", "-c", kLogToConsole + script}, .user = "root", .timeout = timeout});
  EXPECT_LT(Clock::now() - began, kBound - 2s + timeout);
  EXPECT_EQ(result.out.data, "started\n");
  EXPECT_THAT(result.console, HasSubstr("last message"));
  EXPECT_FALSE(sandbox.is_running());
  return result;
}

std::string patched(std::string kernel, std::uint64_t address, std::string_view code) {
  Elf64_Ehdr header{};
  std::memcpy(&header, kernel.data(), sizeof header);
  for (std::size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    std::memcpy(&segment, kernel.data() + header.e_phoff + i * sizeof segment, sizeof segment);
    if (address - segment.p_vaddr >= segment.p_filesz) continue;
    return kernel.replace(segment.p_offset + address - segment.p_vaddr, code.size(), code);
  }
  throw std::runtime_error{"the address is not in the kernel"};
}

TEST(HostileGuest, AKernelThatSpinsWithInterruptsOffTimesOut) {
  Sandbox ordinary{test_options()};
  const auto symbol =
      output_in(ordinary, {.argv = {"grep", "-w", "__x64_sys_swapoff", "/proc/kallsyms"}, .user = "root"});
  const TempFolder prefix;
  prefix.add("share/thaw/vmlinux",
             patched(read_file(built("share/thaw/vmlinux"), kGiB), std::stoull(symbol, nullptr, 16),
                     "\xfa\xeb\xfe"));  // cli; jmp .
  for (const char* name : {"bin", "share/thaw/initrd", "share/thaw/default.erofs", "share/thaw/default.erofs.sha256"}) {
    std::filesystem::create_symlink(built(name), prefix / name);
  }
  auto options = test_options();
  options.locations.prefix = prefix.path();
  options.cold = true;
  Sandbox sandbox{options};
  const auto result = run_as_root(sandbox, "perl -e 'syscall(168, 0)'");
  EXPECT_EQ(result.status, Status::kTimeout);
  EXPECT_EQ(result.failure, "the guest stopped answering");
}

TEST(HostileGuest, ALiveSandboxThatStopsAnsweringTimesOut) {
  const LiveSandboxes live{test_options().locations};
  auto sandbox = live.attach(live.create(test_options()));
  EXPECT_EQ(run_as_root(sandbox, concat(kHoldTheInit, "sleep 1000'")).status, Status::kTimeout);
}

TEST(HostileGuest, APanicIsAFailureWithItsCause) {
  const auto crash_the_init = concat(kHoldTheInit, "syscall(101, 6, 1, 128, 0); syscall(101, 17, 1, 0, 0); sleep 50'");
  Sandbox sandbox{test_options()};
  const auto result = sandbox.run({.argv = {"sh", "-c", crash_the_init}, .user = "root"});
  EXPECT_EQ(result.status, Status::kVmFailure);
  EXPECT_THAT(result.failure, HasSubstr("Kernel panic"));

  const auto ran = run_program(thaw_run({"--user=root", "--", "sh", "-c", crash_the_init}));
  EXPECT_EQ(ran.code, 125);
  EXPECT_THAT(ran.err, ::testing::ContainsRegex("thaw: console: [^\n]*\nthaw: the virtual machine failed: [^\n]*\n$"));
}

TEST(HostileGuest, EndlessNoiseOnTheInitsConnectionIsAFailure) {
  const auto* take_its_sockets = R"(perl -e '$init = syscall(434, 1, 0);
    @sockets = map { syscall(438, $init, $_, 0) } grep { -S "/proc/1/fd/$_" } 0 .. 63;
    $SIG{PIPE} = "IGNORE"; $noise = "\xff" x 4096; sleep 1;
    while (1) { syscall(44, $_, $noise, 4096, 64, 0, 0) for @sockets }')";
  Sandbox sandbox{test_options()};
  const auto result = run_as_root(sandbox, take_its_sockets, 1min);
  EXPECT_EQ(result.status, Status::kVmFailure);
  EXPECT_THAT(result.failure, HasSubstr("broke the protocol"));
}

TEST(HostileGuest, AMonitorThatDoesNotAnswerIsKilledAllTheSame) {
  Sandbox sandbox{test_options()};
  auto process = sandbox.start({.argv = {"sh", "-c", "echo started; sleep 50"}, .timeout = 2s});
  process.read();
  const auto monitor = children_named(::getpid(), "thaw-vmm").back();
  const auto began = Clock::now();
  ::kill(monitor, SIGSTOP);
  EXPECT_EQ(process.wait().status, Status::kTimeout);
  EXPECT_LT(Clock::now() - began, kBound);
  EXPECT_TRUE(eventually([&] { return has_ended(monitor); }));
}

}  // namespace
}  // namespace thaw::test
