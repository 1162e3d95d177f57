#include <fcntl.h>
#include <pty.h>
#include <termios.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/units.h"
#include "tests/kvm/support.h"

// Files, records, the cache and live sandboxes, as a user types them.
namespace thaw::test {
namespace {

Argv thaw_argv(const Argv& words) {
  Argv argv{"env", "THAW_HOME=" + suite_home(), "TOKEN=hunter2", built("bin/thaw")};
  argv.insert(argv.end(), words.begin(), words.end());
  return argv;
}

Ran thaw(const Argv& words, std::string_view input = {}) { return run_program(thaw_argv(words), input); }

// A live sandbox that does not outlive its test.
struct Created {
  explicit Created(const Argv& words) {
    const auto ran = thaw(words);
    EXPECT_EQ(ran.code, 0) << ran.err;
    id = ran.out.substr(0, ran.out.find('\n'));
  }
  Created(const Created&) = delete;
  Created& operator=(const Created&) = delete;
  ~Created() { thaw({"rm", id}); }

  std::string id;
};

TEST(Cli, FilesGoInAndOutAndLimitsAreExplained) {
  const TempFolder folder;
  const auto file = folder.add("a:b", "in\n");
  const auto ran = thaw({"run", "--file", file, "--file", file + ":c:d", "--out", folder / "out", "--output-limit",
                         "2B", "--artifact-limit", "1K", "--", "sh", "-c", "cat a:b c:d | tee both; seq 999 >large"});
  EXPECT_EQ(ran.out, "in");
  EXPECT_THAT(ran.err, AllOf(HasSubstr("--output-limit"), HasSubstr("--artifact-limit")));
  EXPECT_EQ(read_file(folder / "out/both", kKiB), "in\nin\n");
}

TEST(Cli, ARecordReplaysWithoutItsFiles) {
  const TempFolder folder;
  const auto record = folder / "record";
  folder.add("in/\xff", "bytes ");
  std::filesystem::create_directory(folder / "in/it's empty");
  std::filesystem::create_symlink("\xff", folder / "in/link");
  const auto ran = thaw({"run", "--record", record, "--secret", "TOKEN", "--file", folder / "in:/tmp", "--", "sh", "-c",
                         "cat /tmp/in/link -; echo $TOKEN; stat -c '%a %F' /tmp/in/*"},
                        "typed ");
  EXPECT_THAT(ran.out, StartsWith("bytes typed ***\n"));
  std::filesystem::remove_all(folder / "in");
  expect_refusal(thaw({"replay", record}), "--secret");
  const auto same = thaw({"replay", record, "--secret", "TOKEN"});
  EXPECT_EQ(same.code, 0) << same.out << same.err;

  auto text = read_file(record, kMiB);
  EXPECT_THAT(text, Not(HasSubstr("hunter2")));
  write_file(record, text.replace(text.find("bytes typed"), 5, "other"));
  const auto changed = thaw({"replay", record, "--secret", "TOKEN"});
  EXPECT_EQ(changed.code, 1);
  EXPECT_THAT(changed.out, HasSubstr("stdout, line 1"));
}

TEST(Cli, AReplayComparesWhatItsRecordDoesNotHold) {
  const TempFolder folder;
  const auto record = folder / "record", trace = folder / "trace";
  thaw({"run", "--record", record, "--trace", trace, "--file", folder.add("in", ""), "--", "sh", "-c",
        "head -c 32 /dev/urandom >drawn; echo 1 >same"});
  EXPECT_THAT(read_file(trace, kMiB), AllOf(HasSubstr("files in"), HasSubstr("files out")));
  const auto replayed = thaw({"replay", record});
  EXPECT_EQ(replayed.code, 1);
  EXPECT_THAT(replayed.out, AllOf(StartsWith("artifacts, 'drawn'"), Not(HasSubstr("same"))));

  auto text = read_file(record, kMiB);
  EXPECT_EQ(text.find(R"("emulated": true)") != std::string::npos, is_emulated());
  write_file(record, text.replace(text.find("digests"), 7, "unknown"));
  EXPECT_THAT(thaw({"replay", record}).out, HasSubstr("'drawn'\n  not compared"));
}

TEST(Cli, TheCacheAnswersAnEqualRequest) {
  const Argv words{"run", "--cache", "1h", "--", "cat", "/proc/sys/kernel/random/uuid", "-"};
  const auto first = thaw(words, "a").out;
  EXPECT_EQ(first.size(), 38U);
  EXPECT_EQ(thaw(words, "a").out, first);
  EXPECT_NE(thaw(words, "b").out.substr(0, 36), first.substr(0, 36));
}

TEST(Cli, ALiveSandboxFromCreateToRm) {
  const TempFolder folder;
  const Created live{{"create", "--env", "A=1", "--secret", "KEY=hunter2", "--file", folder.add("given", "x")}};
  const auto& id = live.id;
  EXPECT_EQ(thaw({"exec", "--env", "B=2", id, "--lang", "bash", "-c", "echo $A$B >>given"}).code, 0);
  const auto pid = std::stoi(thaw({"exec", id, "--detach", "--", "sleep", "1000"}).out);
  EXPECT_EQ(thaw({"pause", id}).code, 0);
  EXPECT_THAT(thaw({"ls"}).out, ::testing::ContainsRegex(id + " +paused"));
  EXPECT_EQ(thaw({"resume", id}).code, 0);

  const Created copy{{"fork", id}};
  EXPECT_EQ(thaw({"shell", copy.id}, concat("kill ", pid, " && exit 7")).code, 7);
  EXPECT_EQ(thaw({"cp", copy.id + ":given", folder / "back"}).code, 0);
  EXPECT_EQ(read_file(folder / "back", kKiB), "x12\n");

  EXPECT_EQ(thaw({"save", id, "cli-test"}).code, 0);
  EXPECT_EQ(thaw({"run", "--from", "cli-test", "--", "cat", "given"}).out, "x12\n");
  const auto* misread = R"({"jsonrpc": "2.0", "id": 1, "method": "tools/call", )"
                        R"("params": {"name": "read_file", "arguments": {"path": "hunter2"}}})";
  EXPECT_THAT(thaw({"mcp", "--from", "cli-test", "--secret", "KEY=replaced"}, concat(misread, '\n')).out,
              AllOf(HasSubstr("***"), Not(HasSubstr("hunter2"))));
  EXPECT_EQ(thaw({"rm", "cli-test", id}).code, 0);
  EXPECT_THAT(thaw({"ls", "--json"}).out, Not(HasSubstr(id)));
}

TEST(Cli, CtrlCInterruptsACellAndKeepsItsState) {
  const Created live{{"create"}};
  // The other thread takes the signal, and so leaves this one asleep, as does a signal just before the sleep.
  Program cell{thaw_argv({"eval", live.id, "-c", R"(import signal, threading, time
threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
x = 41; print('started', flush=True); time.sleep(1000))"})};
  ASSERT_TRUE(cell.await_output("started"));
  ::kill(cell.pid(), SIGINT);
  const auto interrupted = cell.finish();
  EXPECT_THAT(interrupted.err, HasSubstr("KeyboardInterrupt"));
  EXPECT_EQ(interrupted.code, 1) << interrupted.err;
  EXPECT_EQ(thaw({"eval", live.id}, "print('out'); x + 1").out, "out\n42\n");
}

TEST(Cli, AShellHasATerminalAndGivesOursBack) {
  const Created live{{"create"}};
  int master = -1, slave = -1;
  std::array<char, 256> name{};
  winsize size{.ws_row = 31, .ws_col = 97};
  check(::openpty(&master, &slave, name.data(), nullptr, &size), "openpty");
  const UniqueFd keys{master}, terminal{slave};
  const auto is_raw = [&] {
    termios settings{};
    return ::tcgetattr(slave, &settings) == 0 && (settings.c_lflag & ICANON) == 0;
  };
  auto argv = thaw_argv({"shell", live.id});
  argv.insert(argv.begin(), {"sh", "-c", R"(exec "$@" <"$0")", name.data()});
  Program shell{argv};
  ASSERT_TRUE(eventually(is_raw));
  write_all(master, "stty size; while [[ $(stty size) == 31* ]]; do sleep 0.1; done; stty size\r");
  ASSERT_TRUE(shell.await_output("31 97"));
  size.ws_row = 40;
  ::ioctl(master, TIOCSWINSZ, &size);
  ::kill(shell.pid(), SIGWINCH);
  ASSERT_TRUE(shell.await_output("40 97"));
  ::kill(shell.pid(), SIGTERM);
  EXPECT_EQ(shell.finish().code, 128 + SIGTERM);
  EXPECT_FALSE(is_raw());
}

}  // namespace
}  // namespace thaw::test
