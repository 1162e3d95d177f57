#include <elf.h>

#include <csignal>
#include <cstring>

#include "base/timeline.h"
#include "base/units.h"
#include "tests/kvm/support.h"
#include "tests/support/program.h"
#include "thaw/live.h"

// Each limit ends one command, and the sandbox goes on.
namespace thaw::test {
namespace {

class Limit : public SharedSandbox<roomy_options> {
 protected:
  void TearDown() override { EXPECT_EQ(output_of(python("print('alive')")), "alive\n"); }
};

TEST_F(Limit, CpuTimeCountsEveryProcessAndNoSleep) {
  const auto spun = sandbox().run({.argv = {"sh", "-c", "echo before; (while :; do :; done) & wait"}, .cpu_time = 1s});
  EXPECT_EQ(spun.status, Status::kCpuLimit);
  EXPECT_EQ(spun.shell_code(), 152);
  EXPECT_EQ(spun.out.data, "before\n");
  EXPECT_GE(spun.metrics.cpu_ms, 1000);
  EXPECT_EQ(sandbox().run({.argv = {"sleep", "1.5"}, .cpu_time = 1s}).shell_code(), 0);
}

TEST_F(Limit, AForkPastTheProcessesFails) {
  auto command = python(R"(
import os, time
made = 0
try:
    while os.fork():
        made += 1
    time.sleep(1000)
except BlockingIOError:
    print(made)
)");
  command.processes = 5;
  EXPECT_EQ(output_of(command), "4\n");
}

TEST_F(Limit, AForkBombDoesNotOutliveItsCommand) {
  sandbox().run({.argv = {"bash", "-c", "bomb() { bomb | bomb & }; bomb"}, .processes = 32});
  EXPECT_TRUE(eventually([] { return sandbox().run({.argv = {"pgrep", "-x", "bash"}}).exit_code == 1; }));
}

TEST_F(Limit, CodeThatIsDroppedAtOnceDoesNotRunOn) {
  output_of(python("pass"));  // The next one has to wait for its interpreter.
  sandbox().start(python("import time; time.sleep(1); open('/tmp/ran', 'w')"));
  EXPECT_EQ(output_of(shell("sleep 3; ls /tmp")), "");
}

TEST_F(Limit, AnswersThatAreNotReadEndOnlyTheCaller) {
  const Tool large = [](const ToolCall&) { return '"' + std::string(kMiB, 'x') + '"'; };
  const auto* flood = R"(import os, time; os.write(60, b'{"call": "large"}\n' * 12); time.sleep(50))";
  EXPECT_EQ(sandbox().run({.code = Code{flood}, .tools = {{"large", large}}}).status, Status::kOutOfMemory);
}

TEST_F(Limit, AForbiddenCallEndsTheWholeCommand) {
  const auto result = sandbox().run(shell("echo before; perl -e 'syscall(169, 0, 0, 0)'; echo after"));
  EXPECT_EQ(result.status, Status::kForbiddenSyscall);
  EXPECT_EQ(result.shell_code(), 159);
  EXPECT_EQ(result.out.data, "before\n");
  EXPECT_EQ(sandbox().run(shell("kill -SYS $$")).status, Status::kSignaled);
}

TEST_F(Limit, PoolsOfThreadsAndProcessesRunUntouched) {
  EXPECT_EQ(output_of(python(R"(
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def twice(n): return 2 * n
for pool in ThreadPoolExecutor(2), ProcessPoolExecutor(2):
    print(sum(pool.map(twice, range(4))))
)")),
            "12\n12\n");
  const auto* worker = "new (require('worker_threads').Worker)('console.log(7)', {eval: true})";
  EXPECT_EQ(output_of({.code = Code{worker, Language::kJavaScript}}), "7\n");
}

TEST(Disk, AFullOneFailsTheWriteAndNothingElse) {
  auto options = roomy_options();
  options.disk_bytes = 4 * kMiB;
  Sandbox sandbox{options};
  EXPECT_THAT(sandbox.run(shell("head -c 5M /dev/zero >big")).err.data, HasSubstr("No space left"));
  EXPECT_THAT(error_of([&] { sandbox.write_file("more", std::string(kMiB, 'x')); }), HasSubstr("No space left"));
  EXPECT_EQ(output_in(sandbox, python("import os; print(os.path.getsize('big') >> 20); os.remove('big')")), "3\n");
  EXPECT_EQ(output_in(sandbox, shell("head -c 3M /dev/zero >big && echo fits")), "fits\n");
}

TEST(Disk, MayBeLargerThanMemory) {
  Sandbox sandbox{test_options()};
  auto command = shell("head -c 140M /dev/zero >big && echo end >>big && tail -c 4 big && df -m --output=size .");
  command.timeout = 10min;
  const auto out = output_in(sandbox, command);
  EXPECT_TRUE(out.starts_with("end\n")) << out;
  EXPECT_NEAR(std::stoi(out.substr(out.rfind('\n', out.size() - 2))), 260, 8) << out;
}

TEST(Memory, AHogEndsWhileTheInterpreterBesideItKeepsItsState) {
  Sandbox sandbox{test_options()};
  sandbox.eval("kept = 7; ballast = b'x' * 45_000_000");
  const auto hog = sandbox.run(python("print('before'); kept = [b'x' * 10**7 for _ in range(99)]"));
  EXPECT_EQ(hog.status, Status::kOutOfMemory) << hog.json();
  EXPECT_EQ(hog.out.data, "before\n");
  EXPECT_EQ(sandbox.eval("print(kept)").out.data, "7\n");
  EXPECT_EQ(output_in(sandbox, python("print('cold')")), "cold\n");
}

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
// Guests that no longer keep any limit themselves, so that the host has to.

}  // namespace thaw::test
