#include "vmm/client/monitor.h"

#include "base/units.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

// The owner's side of a monitor that has been taken over.
namespace thaw::test {
namespace {

// Starts as a monitor does, and then does `on_request` whenever one waits.
class FalseMonitor : public ::testing::Test {
 protected:
  monitor::Monitor& start(const std::string& on_request) {
    const auto program = folder_.add("monitor", R"(#!/usr/bin/python3 -IS
import os, select, socket, sys
number = next(word for word in sys.argv if word.startswith("--control=")).split(":")[1]
control = socket.socket(fileno=int(number))
control.send(b"\5" + bytes(4))
control.send(b"\1\1" + bytes(63))
def take(): return socket.recv_fds(control, 99, 8)[1]
while select.select([control], [], []):
    )" + on_request + '\n');
    std::filesystem::permissions(program, std::filesystem::perms::owner_all);
    return monitor_.emplace(monitor::Launch{program, 1, kGiB}, 1024);
  }

  std::string snapshot_with(const std::string& on_request) {
    auto& monitor = start(on_request);
    return error_of([&] { monitor.snapshot(memory_file().get(), memory_file().get(), -1); });
  }

  TempFolder folder_;
  std::optional<monitor::Monitor> monitor_;
};

TEST_F(FalseMonitor, ASnapshotStandsIfItsFilesAreClosed) {
  EXPECT_EQ(snapshot_with(R"([os.close(fd) for fd in take()]; control.send(b"\2"))"), "(nothing was thrown)");
}

TEST_F(FalseMonitor, KeepingASnapshotsFileEndsIt) {
  EXPECT_THAT(snapshot_with(R"(os.close(take()[0]); control.send(b"\2"))"), HasSubstr("kept a snapshot's files"));
}

TEST_F(FalseMonitor, AForksFilesAreSealed) {
  const auto state = memory_file(), changes = memory_file();
  start(R"([os.close(fd) for fd in take()]; control.send(b"\2"))").snapshot(state.get(), changes.get(), -1);
  EXPECT_THAT(error_of([&] { write_all(changes.get(), "x"); }), HasSubstr("not permitted"));
}

TEST_F(FalseMonitor, LeavingThemInAnUnreadRequestEndsIt) {
  EXPECT_THAT(snapshot_with(R"(control.send(b"\2"))"), HasSubstr("kept a snapshot's files"));
}

TEST_F(FalseMonitor, ItsWordsStayText) {
  const auto error = snapshot_with(R"(take(); control.send(b"\3\0\4\0\0\0a\n\033b"))");
  EXPECT_EQ(error, printable("a\n\033b"));
}

}  // namespace
}  // namespace thaw::test
