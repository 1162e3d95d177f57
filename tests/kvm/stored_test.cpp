#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <future>

#include "base/units.h"
#include "sandbox/live/protocol.h"
#include "sandbox/vm/templates.h"
#include "tests/kvm/support.h"
#include "tests/support/fault_injection.h"
#include "thaw/live.h"
#include "thaw/verify.h"

// tests/sandbox/crash_test.cpp tries every point of failure. These try a few, with a real guest behind them.
namespace thaw::test {
namespace {

// An installation without guest files, so that no time goes into reading those.
std::vector<std::string> verdicts_in(const std::string& home) {
  std::vector<std::string> verdicts;
  for (const auto& found : verify({.prefix = home, .home = home})) verdicts.push_back(found.text().substr(0, 19));
  return verdicts;
}

void flip_byte(const std::string& path, std::uint64_t offset) {
  fs::permissions(path, fs::perms::owner_write, fs::perm_options::add);
  const auto file = open_file(path, O_RDWR);
  std::array<std::byte, 1> byte{};
  read_at(file.get(), byte, offset);
  byte[0] = ~byte[0];
  write_at(file.get(), byte, offset);
}

// A pidfd, which no other process can come to have.
UniqueFd keeper_of(const std::string& id) {
  const auto socket = connect_abstract(keeper::socket_name(suite_home(), id));
  ucred peer{};
  socklen_t size = sizeof peer;
  check(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "finding the keeper");
  return UniqueFd{static_cast<int>(check(::syscall(SYS_pidfd_open, peer.pid, 0), "pidfd_open"))};
}

class Stored : public ::testing::Test {
 protected:
  void TearDown() override {
    for (const auto& listing : live_.list()) live_.remove(listing.name);
  }

  static std::string at(std::string_view name) { return concat(suite_home(), '/', name); }

  static std::string note_in(const std::string& name) {
    auto options = test_options();
    options.from = name;
    return Sandbox{options}.read_file("note");
  }

  LiveSandboxes live_{test_options().locations};
};

TEST_F(Stored, ASandboxGoesOnWhenItsPauseOrSaveMeetsAFullDisk) {
  fs::create_directory(at("stored"), suite_home());
  SmallDisk::mounted_at(at("stored"), [&](const SmallDisk& disk) {
    write_file(at("stored/filler"), "A tmpfs of no pages would have no limit.");
    const auto id = live_.create(test_options());
    auto sandbox = live_.attach(id);
    auto cat = sandbox.start({.argv = {"cat"}, .has_input = true});
    // The room ends in the library's first write, in the monitor's, and in the copy of the template's memory.
    for (const std::uint64_t pages : {0U, 16U, 3500U}) {
      disk.leave_pages(pages);
      EXPECT_THAT(error_of([&] { live_.pause(id); }), AllOf(HasSubstr("cannot pause " + id), HasSubstr("No space")));
      EXPECT_THAT(error_of([&] { live_.save(id, "a"); }), AllOf(HasSubstr("cannot save 'a'"), HasSubstr("No space")));
      EXPECT_THAT(list_folder(at("stored")), ElementsAre("filler"));
      cat.write("alive");
      EXPECT_EQ(cat.read().value().data, "alive");
    }
    EXPECT_EQ(live_.list().size(), 1U);
    live_.remove(id);
  });
}

TEST_F(Stored, AKilledSaveLeavesTheSandboxRunningAndTheOldSaveOrTheNew) {
  const auto id = live_.create(test_options());
  auto sandbox = live_.attach(id);
  sandbox.write_file("note", "old");
  live_.save(id, "a");
  sandbox.write_file("note", "new");
  const auto drafts = [&] { return list_folder(at("stored")); };
  for (const char* reached : {"changes", "manifest", "sums"}) {
    const auto before = drafts();
    const auto has_reached = [&] {
      return std::ranges::any_of(drafts(), [&](const std::string& name) {
        return std::ranges::count(before, name) == 0 && fs::exists(concat(at("stored/"), name, '/', reached));
      });
    };
    EXPECT_TRUE(killed_when(has_reached, {"env", "THAW_HOME=" + suite_home(), built("bin/thaw"), "save", id, "a"}));
    EXPECT_EQ(note_in("a"), "old") << reached;
    EXPECT_EQ(sandbox.read_file("note"), "new");
  }
  live_.save(id, "a");
  EXPECT_EQ(note_in("a"), "new");
}

TEST_F(Stored, AKeeperKilledInAPauseLeavesTheLastPauseOrThatOne) {
  const auto id = live_.create(test_options());
  live_.attach(id).write_file("note", "old");
  live_.pause(id);
  live_.resume(id);
  live_.attach(id).write_file("note", "new");
  const auto keeper = keeper_of(id);
  const auto before = list_folder(at("stored"));
  auto pausing = std::async(std::launch::async, [&] { return error_of([&] { live_.pause(id); }); });
  while (list_folder(at("stored")) == before && pausing.wait_for(100us) == std::future_status::timeout) continue;
  ::syscall(SYS_pidfd_send_signal, keeper.get(), SIGKILL, nullptr, 0);
  const bool has_failed = pausing.get().starts_with("cannot pause");
  live_.resume(id);
  EXPECT_THAT(live_.attach(id).read_file("note"), ::testing::AnyOf("new", has_failed ? "old" : "new"));
}

TEST_F(Stored, ADamagedSandboxIsRefusedByNameAndLeftAsItIs) {
  const auto id = live_.create(test_options());
  live_.attach(id).write_file("note", "kept");
  live_.pause(id);
  const auto refusal = [&] { return error_of([&] { live_.resume(id); }); };
  const auto state = concat(at("paused/"), id, "/state"), changes = concat(at("paused/"), id, "/changes");
  flip_byte(state, 100);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(id), HasSubstr("state is damaged")));
  flip_byte(state, 100);
  flip_byte(state, 8);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(id), HasSubstr("use a newer one")));
  flip_byte(state, 8);
  fs::rename(changes, changes + "-whole");
  write_file(changes, "cut");
  EXPECT_THAT(refusal(), AllOf(HasSubstr(id), HasSubstr("changes file has 3 bytes")));
  fs::rename(changes + "-whole", changes);
  live_.resume(id);
  EXPECT_EQ(live_.attach(id).read_file("note"), "kept");
}

// One test, which starts from a copy of the suite's template, since each build takes seconds in the emulated host.
TEST(StoredTemplate, IsBuiltAgainAfterDamageAndAKillAndIsPrivate) {
  const TempFolder root;
  const auto& home = root.path();
  const Sandbox of_the_suite{test_options()};
  const fs::path original = concat(suite_home(), "/templates/", template_name(VmSpec{test_options()}));
  const auto templates = root / "templates", name = original.filename().string();
  fs::create_directory(templates, home);
  fs::copy(original, fs::path{templates} / name);
  EXPECT_THAT(verdicts_in(home), ElementsAre("intact     template"));
  flip_byte(concat(templates, '/', name, "/memory"), 20 * kMiB);
  EXPECT_THAT(verdicts_in(home), ElementsAre("damaged    template"));

  const auto run = thaw_run({"--", "true"}, home);
  const auto has_draft = [&] { return list_folder(templates).size() > 1; };
  EXPECT_TRUE(killed_when(has_draft, run));
  EXPECT_THAT(verdicts_in(home), IsEmpty());

  const auto usual = ::umask(0);
  EXPECT_EQ(run_program(run).code, 0);
  ::umask(usual);
  EXPECT_THAT(list_folder(templates), ElementsAre(name, name + ".lock"));
  EXPECT_THAT(verdicts_in(home), ElementsAre("intact     template"));
  for (const auto& entry : fs::recursive_directory_iterator{home}) {
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
  }

  fs::permissions(home, fs::perms::all);
  expect_refusal(run_program(run), "others can write");
}

TEST(FullHostDisk, EndsTheGuestWhoseWritesItCannotHoldAndSaysSo) {
  const TempFolder home;
  SmallDisk::mounted_at(home.path(), [&](const SmallDisk& disk) {
    auto options = test_options();
    options.locations.home = home.path();
    options.cold = true;
    Sandbox sandbox{options};
    disk.leave_pages(100);
    const auto result = sandbox.run(sh("head -c 4M /dev/urandom >data; sync"));
    EXPECT_EQ(result.status, Status::kVmFailure);
    EXPECT_THAT(result.failure, HasSubstr("the host cannot store the guest's disk: No space left"));
  });
}

}  // namespace
}  // namespace thaw::test
