#include <csignal>

#include "base/units.h"
#include "tests/kvm/support.h"

// What a command finds in the guest, and how it ends. These share one sandbox, which each must leave usable.
namespace thaw::test {
namespace {

using InGuest = SharedSandbox<>;

TEST_F(InGuest, AnExitIsToldFromASignal) {
  const auto exited = sandbox().run(shell("exit 139"));
  EXPECT_EQ(exited.status, Status::kExited);
  EXPECT_EQ(exited.exit_code, 139);
  EXPECT_EQ(exited.signal, std::nullopt);
  const auto killed = sandbox().run(shell("kill -SEGV $$"));
  EXPECT_EQ(killed.status, Status::kSignaled);
  EXPECT_EQ(killed.exit_code, std::nullopt);
  EXPECT_EQ(killed.signal, SIGSEGV);
}

TEST_F(InGuest, WhatCannotRunEndsAsInAShell) {
  const auto missing = sandbox().run({.argv = {"absent-program"}});
  EXPECT_EQ(missing.exit_code, 127);
  EXPECT_THAT(missing.err.data, HasSubstr("absent-program"));
  EXPECT_EQ(sandbox().run({.argv = {"/etc/hosts"}}).exit_code, 126);
  EXPECT_THAT(sandbox().run({.argv = {"true"}, .workdir = "/etc/hosts/no"}).err.data, HasSubstr("/etc/hosts/no"));
}

TEST_F(InGuest, TheUserHasNoPrivilege) {
  EXPECT_EQ(output_of(shell("id -u; id -G; pwd; grep -E 'CapPrm|CapEff|NoNewPrivs' /proc/self/status")),
            "1000\n1000\n/home/user\nCapPrm:\t0000000000000000\nCapEff:\t0000000000000000\nNoNewPrivs:\t1\n");
  EXPECT_EQ(output_of(shell("exec 2>/dev/null; touch /usr/x || echo a; kill 1 || echo b; head -c 1 /dev/vda || echo c;"
                            "echo $$ >/sys/fs/cgroup/cgroup.procs || echo d")),
            "a\nb\nc\nd\n");
}

TEST_F(InGuest, ACommandInheritsNothingFromTheInit) {
  EXPECT_EQ(output_of({.argv = {"nice"}}), "0\n");
  EXPECT_EQ(output_of({.argv = {"ls", "/proc/self/fd"}}), "0\n1\n2\n3\n");
  EXPECT_EQ(output_of({.argv = {"grep", "-E", "SigBlk|SigIgn", "/proc/self/status"}}),
            "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}

TEST_F(InGuest, ProgramsHaveAvx2WhereTheHostHas) {
  const auto* script = "grep -ow avx2 /proc/cpuinfo | uniq; seq 100000 | cksum";
  const auto on_the_host = run_program({"sh", "-c", script}).out;
  EXPECT_EQ(output_of(sh(script)), on_the_host);
  EXPECT_TRUE(on_the_host.starts_with("avx2") || !is_emulated());
}

TEST_F(InGuest, TheLocaleIsUtf8) { EXPECT_EQ(output_of({.argv = {"wc", "-m"}}, "żółw"), "4\n"); }

TEST_F(InGuest, TheEverydayToolsAndPackagesAreThere) {
  EXPECT_EQ(
      output_of(shell(
          "for tool in npm npx make cc c++ sudo wget unzip zip xz jq less patch file sqlite3 ss ip mount ssh pytest; "
          "do type -P $tool >/dev/null || echo $tool; done; LC_ALL=en_US.UTF-8 locale charmap")),
      "UTF-8\n");
  EXPECT_EQ(output_of(python("from importlib.util import find_spec\n"
                             "print([n for n in 'requests yaml bs4 openpyxl scipy PIL IPython tqdm jinja2'.split() if "
                             "not find_spec(n)])")),
            "[]\n");
}

// Each call gets arguments that cannot work, so only its absence gives ENOSYS.
TEST_F(InGuest, TheKernelHasWhatProgramsCall) {
  const auto* code = R"(
import ctypes, errno, fcntl, os, socket
libc = ctypes.CDLL(None, use_errno=True)
calls = dict(bpf=321, io_uring_setup=425, landlock_create_ruleset=444, userfaultfd=323, rseq=334, fanotify_init=300,
             request_key=249, kcmp=312, name_to_handle_at=303, acct=163, cachestat=451, setns=308)
print([name for name, number in calls.items()
       if libc.syscall(number, -1, -1, -1, -1, -1) < 0 and ctypes.get_errno() in (errno.ENOSYS, errno.EOPNOTSUPP)])
fcntl.fcntl(os.open(".", os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_CREATE)
for family in 4, 12:  # NETLINK_SOCK_DIAG, NETLINK_NETFILTER
    socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family)
print(sorted(os.listdir("/proc/self/ns")), os.access("/dev/fuse", os.W_OK), os.access("/dev/net/tun", os.W_OK))
)";
  EXPECT_EQ(output_of(python(code)),
            "[]\n['cgroup', 'ipc', 'mnt', 'net', 'pid', 'pid_for_children', 'time', "
            "'time_for_children', 'user', 'uts'] True True\n");
  EXPECT_EQ(output_of(shell("unshare -rn ip link add name one type veth && ulimit -c unlimited && cd $(mktemp -d) && "
                            "{ sh -c 'kill -SEGV $$'; ls; }")),
            "core\n");
}

TEST_F(InGuest, A32BitProgramRunsUnderTheSameFilter) {
  const auto run = [](int call) {
    return sandbox().run(shell(concat("cd /tmp; as --32 -o 32.o <<<'mov $", call,
                                      ", %eax; mov $42, %ebx; int $128' && ld -m elf_i386 -o 32 32.o; exec ./32")));
  };
  constexpr int kExit = 1, kReboot = 88;
  EXPECT_EQ(run(kExit).exit_code, 42);
  EXPECT_EQ(run(kReboot).signal, SIGSYS);
}

TEST_F(InGuest, TheUsualDeviceFilesWork) {
  const auto result =
      sandbox().run(shell("cat <(echo a) /dev/stdin >/dev/stdout; echo c >/dev/stderr; : >/tmp/d"), "b\n");
  EXPECT_EQ(result.out.data + result.err.data, "a\nb\nc\n");
}

TEST_F(InGuest, PythonFindsPoolsTerminalsAndLoopback) {
  const auto* code = R"(
import multiprocessing, os, socket
with multiprocessing.Pool(2) as pool:
    print(pool.map(len, ["a", "bc"]))
print(os.ttyname(os.openpty()[1]))
for host, family in [("localhost", socket.AF_INET), (socket.gethostname(), socket.AF_INET), ("::1", socket.AF_INET6)]:
    with socket.create_server((host, 0), family=family) as server:
        socket.create_connection((host, server.getsockname()[1])).close()
print(os.listdir("/sys/class/net"))
)";
  EXPECT_EQ(output_of({.argv = {"python3", "-c", code}}), "[1, 2]\n/dev/pts/0\n['lo']\n");
}

TEST_F(InGuest, AProgramMayReserveMoreMemoryThanThereIs) {
  EXPECT_EQ(output_of(python("import mmap; print(len(mmap.mmap(-1, 1 << 32, mmap.MAP_PRIVATE)))")), "4294967296\n");
}

TEST_F(InGuest, OrphansAreReaped) {
  const auto* script = "pid=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$pid ]; do sleep 0.1; done; echo gone";
  EXPECT_EQ(output_of(shell(script)), "gone\n");
}

TEST_F(InGuest, InputAndOutputFlowAtOnceAndWhole) {
  const auto data = random_bytes(9 * kMiB, 5);
  EXPECT_TRUE(output_of({.argv = {"cat"}}, data) == data);
  EXPECT_EQ(output_of({.argv = {"cat"}}), "");
}

TEST_F(InGuest, InputThatIsNotWantedIsRefused) {
  auto process = sandbox().start({.argv = {"bash", "-c", "exec <&-; sleep 1000"}, .has_input = true});
  EXPECT_FALSE(process.write(std::string(4 * kMiB, 'x')));
}

TEST_F(InGuest, TheExitFollowsAllOutputAndWaitsForNoChild) {
  const auto out = output_of(shell("sleep 1000 & head -c 1500000 /dev/zero; echo end"));
  EXPECT_EQ(out.size(), 1'500'004U);
  EXPECT_TRUE(out.ends_with("end\n"));
}

TEST_F(InGuest, AChildThatNeverStopsWritingDoesNotHoldTheExit) {
  EXPECT_EQ(sandbox().start(shell("timeout 5 yes & sleep 0.2; exit 4")).wait().exit_code, 4);
  sandbox().run({.argv = {"pkill", "yes"}});
}

TEST_F(InGuest, ATimeoutKillsEveryProcessAndKeepsTheOutput) {
  auto command = shell("trap '' TERM; (setsid sleep 4242 &); echo before; sleep 1000");
  command.timeout = 3s;
  const auto result = sandbox().run(command);
  EXPECT_EQ(result.status, Status::kTimeout);
  EXPECT_EQ(result.out.data, "before\n");
  EXPECT_GE(result.metrics.wall_ms, 3000);
  EXPECT_EQ(output_of(shell("while pgrep -fx 'sleep 4242'; do sleep 0.1; done >/dev/null; echo none")), "none\n");
}

TEST_F(InGuest, ASignalReachesTheCommand) {
  auto process = sandbox().start(shell("trap 'exit 9' INT; echo ready; while :; do sleep 0.1; done"));
  EXPECT_EQ(process.read().value().data, "ready\n");
  process.signal(SIGINT);
  EXPECT_EQ(process.wait().exit_code, 9);
}

TEST_F(InGuest, AStalledCommandHoldsUpNoOther) {
  auto stalled = sandbox().start(shell("head -c 3000000 /dev/zero; touch /tmp/wrote"));
  EXPECT_EQ(output_of(shell("sleep 2; test -e /tmp/wrote || echo held")), "held\n");
  EXPECT_EQ(stalled.collect().out.data.size(), 3'000'000U);
}

TEST_F(InGuest, OutputPastALimitIsDroppedAndFlagged) {
  const auto result = sandbox().run({.argv = {"sh", "-c", "seq 1000; echo fin >&2"}, .output_limit = 4});
  EXPECT_EQ(result.out.data + result.err.data, "1\n2\nfin\n");
  EXPECT_TRUE(result.out.truncated);
  EXPECT_FALSE(result.err.truncated);
}

TEST_F(InGuest, FilesAreWrittenWithTheUsersRights) {
  const auto data = random_bytes(kMiB + 1, 6);
  sandbox().write_file("new/a b\n.bin", data);
  EXPECT_TRUE(output_of({.argv = {"cat", "new/a b\n.bin"}}) == data);
  output_of(shell("ln -s /etc/passwd planted; mkfifo pipe"));
  EXPECT_THAT(error_of([] { sandbox().write_file("planted", "x"); }), HasSubstr("Permission denied"));
  EXPECT_THAT(error_of([] { sandbox().write_file("pipe", "x"); }), HasSubstr("'pipe'"));
}

TEST_F(InGuest, ABadCommandIsRefusedAndCostsNothing) {
  EXPECT_THROW(sandbox().start({}), std::runtime_error);
  EXPECT_THROW(sandbox().start({.argv = {std::string{"a\0b", 3}}}), std::runtime_error);
  EXPECT_THROW(sandbox().start({.argv = {"env"}, .env = {{"A=B", "c"}}}), std::runtime_error);
  EXPECT_THROW(sandbox().start({.argv = {"echo", std::string(5 * kMiB, 'x')}}), std::runtime_error);
  EXPECT_EQ(output_of(shell("echo fine")), "fine\n");
}

}  // namespace
}  // namespace thaw::test
