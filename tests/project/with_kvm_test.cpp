#include <csignal>

#include "base/error.h"
#include "tests/support/files.h"
#include "tests/support/loopback.h"
#include "tests/support/matchers.h"

// Each test here starts the emulated host, so there are few, and they do not run at once.
namespace thaw::test {
namespace {

Argv emulated(const TempFolder& folder, const Argv& words) {
  Argv argv{"env",          "-C",
            folder.path(),  "THAW_HOME=" + (folder / "home"),
            "GIVEN=a b\nc", checked_out("scripts/with-kvm"),
            "--emulate"};
  argv.insert(argv.end(), words.begin(), words.end());
  return argv;
}

TEST(WithKvm, PassesEverythingThrough) {
  const TempFolder folder;
  const auto input = random_bytes(300'000, 4);
  const auto* script =
      R"(cat; printf '%s|%s' "$GIVEN" "$1" >&2; test -w /dev/kvm && echo 1 >here && echo 2 >"$THAW_HOME/kept" &&
                          echo 3 >/tmp/scratch && ! touch /usr/x 2>/dev/null && exit 7)";
  const auto ran = run_program(emulated(folder, {"sh", "-c", script, "sh", "it's $HOME"}), input);
  EXPECT_EQ(ran.code, 7);
  EXPECT_TRUE(ran.out == input);
  EXPECT_EQ(ran.err, "a b\nc|it's $HOME");
  EXPECT_EQ(read_file(folder / "here", 10) + read_file(folder / "home/kept", 10), "1\n2\n");
}

TEST(WithKvm, ForwardsAPortAndEndsOnASignal) {
  const auto free_port = SilentServer{}.port();
  const TempFolder folder;
  const auto port = concat(free_port);
  const auto server = concat("import signal, socket; s = socket.create_server(('127.0.0.1', ", port,
                             ")); print('up', flush=True); s.accept()[0].sendall(b'hello'); signal.pause()");
  Program host{emulated(folder, {"--forward", port, "/usr/bin/python3", "-c", server})};
  ASSERT_TRUE(host.await_output("up"));
  const auto client = connect_to_loopback(free_port);
  ASSERT_TRUE(client);
  EXPECT_EQ(read_to_end(client.get(), 100), "hello");
  ::kill(host.pid(), SIGTERM);
  EXPECT_EQ(host.finish().code, 128 + SIGTERM);
}

TEST(WithKvm, RefusesBadUsage) {
  expect_refusal(run_program({checked_out("scripts/with-kvm")}), "no command");
  expect_refusal(run_program({checked_out("scripts/with-kvm"), "--forward", "http", "true"}), "--forward");
  expect_refusal(run_program({checked_out("scripts/with-kvm"), "--intel", "--forward", "80", "true"}), "--intel");
}

}  // namespace
}  // namespace thaw::test
