#include "sandbox/exec/init_client.h"

#include <sys/socket.h>

#include <atomic>

#include "base/io.h"
#include "base/socket.h"
#include "base/units.h"
#include "guest/protocol/files.h"
#include "sandbox/exec/operation.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "vmm/client/monitor.h"

namespace thaw::test {
namespace {

using exec::Type;

constexpr std::uint32_t kId = 1;

// The test plays a guest, often a hostile one.
class InitClientTest : public ::testing::Test {
 protected:
  void say(const std::string& bytes) const { send_all(sockets_.theirs.get(), bytes); }
  Operation start(std::chrono::milliseconds timeout = 1h) {
    return {*init_, exec::Exec{.timeout_ms = static_cast<std::uint64_t>(timeout.count())}};
  }

  SocketPair sockets_{SOCK_STREAM};
  std::atomic<bool> killed_ = false;
  std::shared_ptr<InitClient> init_ = std::make_shared<InitClient>(
      InitClient::Peer{sockets_.ours.get(), [this] { killed_ = true; },
                       [] { return monitor::Stopped{"the guest reset", "[1.0] Kernel panic - oops\r\ntrace"}; }},
      InitClient::Connection::kRestored);
};

TEST_F(InitClientTest, FramesMayArriveAByteAtATime) {
  auto command = start();
  const auto bytes = exec::pack(kId, exec::Started{}) + exec::pack({Type::kStderr, kId, "text"}) +
                     exec::pack(kId, exec::Exited{.number = 3, .wall_us = 1500});
  for (const char byte : bytes) say({byte});
  const auto output = command.read().value();
  EXPECT_EQ(output.stream, Type::kStderr);
  EXPECT_EQ(output.data, "text");
  const auto outcome = command.wait();
  EXPECT_EQ(outcome.exit_code, 3);
  EXPECT_EQ(outcome.metrics.wall_ms, 1.5);
  EXPECT_FALSE(killed_);
}

TEST_F(InitClientTest, ADeadVmFailsThisCommandAndTheNext) {
  auto command = start();
  sockets_.theirs.reset();
  const auto outcome = command.wait();
  EXPECT_EQ(outcome.status, Status::kVmFailure);
  EXPECT_EQ(describe_failure(outcome), "the guest reset (Kernel panic - oops)");
  EXPECT_FALSE(command.write("input"));
  EXPECT_EQ(start().wait().status, Status::kVmFailure);
}

TEST_F(InitClientTest, AGuestThatFallsSilentTimesOutFromOutside) {
  auto command = start(1ms);
  say(exec::pack(kId, exec::Started{}) + exec::pack({Type::kStdout, kId, "kept"}));
  EXPECT_EQ(command.read().value().data, "kept");
  EXPECT_EQ(command.wait().status, Status::kTimeout);
  EXPECT_THAT(command.wait().console, HasSubstr("trace"));
  EXPECT_TRUE(killed_);
}

TEST_F(InitClientTest, EndlessOutputWithinItsCreditDoesNotPutOffTheTimeout) {
  auto command = start(1ms);
  say(exec::pack(kId, exec::Started{}));
  const auto frame = exec::pack({Type::kStdout, kId, std::string(1000, 'x')});
  std::array<char, 4096> credits{};
  do {
    say(frame);
    ::recv(sockets_.theirs.get(), credits.data(), credits.size(), MSG_DONTWAIT);
  } while (command.read());
  EXPECT_EQ(command.wait().status, Status::kTimeout);
}

TEST_F(InitClientTest, OutputBeyondItsCreditEndsTheVm) {
  auto command = start();
  say(exec::pack(kId, exec::Started{}));
  const auto frame = exec::pack({Type::kStdout, kId, std::string(exec::kMaxData, 'x')});
  for (int i = 0; i < 1000; ++i) say(frame);
  EXPECT_THAT(command.wait().failure, HasSubstr("credit"));
}

TEST_F(InitClientTest, ClosingFreesAWriterThatWaitsForCredit) {
  auto command = start();
  std::thread closer{[this] {
    std::array<char, 4096> buffer{};
    for (std::size_t total = 0; total < exec::kInputWindow;) total += read_some(sockets_.theirs.get(), buffer);
    init_->close();
  }};
  EXPECT_FALSE(command.write(std::string(2 * exec::kInputWindow, 'x')));
  closer.join();
  EXPECT_EQ(command.wait().failure, "the sandbox was closed");
}

TEST_F(InitClientTest, AWriterCanGiveUpWaitingForCredit) {
  const std::jthread reader{[this] {
    std::array<char, 4096> buffer{};
    for (std::size_t total = 0; total < exec::kInputWindow;) total += read_some(sockets_.theirs.get(), buffer);
  }};
  auto command = start();
  EXPECT_FALSE(command.write(std::string(2 * exec::kInputWindow, 'x'), [] { return true; }));
  EXPECT_TRUE(init_->is_open());
}

TEST_F(InitClientTest, ASnapshotExcusesAGuestThatIsLate) {
  const SocketPair sockets{SOCK_STREAM};
  std::atomic<bool> asked = false;
  const auto init = std::make_shared<InitClient>(
      InitClient::Peer{sockets.ours.get(), [this] { killed_ = true; }, {}, [&] { return asked = true; }},
      InitClient::Connection::kRestored);
  Operation command{*init, exec::Exec{.timeout_ms = 1}};
  send_all(sockets.theirs.get(), exec::pack(kId, exec::Started{}));
  ASSERT_TRUE(eventually([&] { return asked.load(); }));
  send_all(sockets.theirs.get(), exec::pack(kId, exec::Exited{}));
  EXPECT_EQ(command.wait().status, Status::kExited);
  EXPECT_FALSE(killed_);
}

// As an `Exec` that has gained a field would be.
struct Grown {
  static constexpr Type kType = Type::kSync;
  std::uint8_t old = 1, added = 2;

  void fields(auto& codec) {
    codec(old);
    codec.since(2, added);
  }
};

TEST(SavedInit, IsSentOnlyWhatItsRevisionKnows) {
  for (const auto& [revision, payload] : {std::pair{1U, "\1"}, {2U, "\1\2"}}) {
    const SocketPair sockets{SOCK_STREAM};
    const auto init = std::make_shared<InitClient>(InitClient::Peer{.socket = sockets.ours.get(), .revision = revision},
                                                   InitClient::Connection::kRestored);
    if (revision == 1) {
      EXPECT_THAT(error_of([&] { Operation(*init, exec::Measure{}); }), HasSubstr("an earlier release"));
    }
    const Operation operation{*init, Grown{}};
    std::array<char, 64> sent{};
    EXPECT_EQ(std::string(sent.data(), read_some(sockets.theirs.get(), sent)), exec::pack({Type::kSync, kId, payload}));
  }
}

TEST(OperationState, ACallerThatWasStoppedGivesTheGuestOneMoreChance) {
  OperationState operation;
  for (const bool overdue : {false, true}) {
    operation.deadline = Clock::now() - 1min;
    operation.check_deadline();
    EXPECT_EQ(operation.overdue, overdue);
  }
}

TEST(OperationState, ATransferThatWaitsForItsReaderIsNotLate) {
  OperationState operation{.request = Type::kReadFile, .deadline = Clock::now(), .output = {{Type::kStdout, "unread"}}};
  operation.check_deadline();
  EXPECT_FALSE(operation.overdue);
}

class FalseFrames : public InitClientTest, public ::testing::WithParamInterface<std::string> {};

TEST_P(FalseFrames, EndTheVm) {
  auto command = start();
  say(exec::pack(kId, exec::Started{}) + GetParam());
  const auto outcome = command.wait();
  EXPECT_EQ(outcome.status, Status::kVmFailure);
  EXPECT_THAT(outcome.failure, HasSubstr("broke the protocol"));
  EXPECT_TRUE(killed_);
}

INSTANTIATE_TEST_SUITE_P(InitClient, FalseFrames,
                         ::testing::Values(encode(exec::Header{~0U, kId, Type::kStdout}),
                                           exec::pack({Type{200}, kId, ""}), exec::pack(kId + 1, exec::Started{}),
                                           exec::pack(kId, exec::Started{}), exec::pack(kId, exec::Hello{}),
                                           exec::pack(kId, exec::Done{}), exec::pack(kId, exec::InputCredit{0}),
                                           exec::pack(kId, exec::InputCredit{exec::kCreditStep}),
                                           exec::pack({Type::kStdout, kId, ""}),
                                           exec::pack(kId, exec::InputClosed{}) + exec::pack(kId, exec::InputClosed{}),
                                           exec::pack({Type::kExited, kId, "short"}),
                                           exec::pack(kId, exec::Exited{.reason = exec::Exited::Reason{9}}),
                                           exec::pack(kId, exec::Exited{exec::Exited::Reason::kSignal, 200})),
                         [](const auto& value) { return concat(value.index); });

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
// The owner's side of a monitor that has been taken over.

}  // namespace thaw::test
