#include <csignal>
#include <future>

#include "tests/kvm/server.h"
#include "thaw/live.h"

// The server and the command line on one host, with the same sandboxes. tests/clients has the server's own API.
namespace thaw::test {
namespace {

class Served : public ::testing::Test {
 protected:
  void SetUp() override { start(); }

  void TearDown() override {
    stop(SIGTERM);
    for (const auto& listing : live_.list()) live_.remove(listing.name);
    std::filesystem::remove_all(suite_home() + "/served");
  }

  void start() { server_ = std::make_unique<Server>(suite_home(), Argv{"--memory=128M", "--pool-size=1"}); }
  std::string stop(int signal) { return server_->stop(signal); }
  static Argv thaw(Argv words) { return thaw_in(suite_home(), std::move(words)); }

  Server::Response ask(std::string_view request, std::string_view body = {}) const {
    return server_->ask(request, body);
  }
  std::string create(std::string_view body = {}) const {
    return parse_json(ask("POST /sandboxes", body).body).at("sandboxID");
  }
  std::string state_of(const std::string& id) const { return server_->state_of(id); }
  bool succeeds_in(const std::string& id, const std::string& script) const { return server_->succeeds_in(id, script); }

  LiveSandboxes live_{test_options().locations};
  std::unique_ptr<Server> server_;
};

TEST_F(Served, TheCommandLineSeesAndChangesItsSandboxes) {
  ASSERT_TRUE(eventually([&] { return ask("GET /metrics").body.find("\"ready\"} 1") != std::string::npos; }));
  EXPECT_THAT(live_.list(), IsEmpty()) << "one that waits in the pool is nobody's yet";

  const auto id = create(R"({"envVars": {"GIVEN": "by the client"}})");
  EXPECT_THAT(run_program(thaw({"ls"})).out, HasSubstr(id + "  running"));
  EXPECT_EQ(run_program(thaw({"exec", id.substr(0, 12), "--", "sh", "-c", "echo $GIVEN | tee note"})).out,
            "by the client\n");
  EXPECT_THAT(run_program({"cat", "/proc/net/unix"}).out, Not(HasSubstr(id.substr(0, 12))));

  EXPECT_EQ(run_program(thaw({"pause", id})).code, 0);
  EXPECT_TRUE(eventually([&] { return state_of(id) == "paused"; }));
  EXPECT_EQ(ask(concat("POST /sandboxes/", id, "/connect")).status, 201);
  EXPECT_TRUE(succeeds_in(id, "grep \"$GIVEN\" note"));

  EXPECT_EQ(run_program(thaw({"rm", id})).code, 0);
  EXPECT_TRUE(eventually([&] { return state_of(id) == "gone"; }));
  const auto paused = create();
  ask(concat("POST /sandboxes/", paused, "/pause"));
  live_.remove(paused);
  EXPECT_TRUE(eventually([] { return list_folder(suite_home() + "/served/0").empty(); })) << "it has the tokens";
  EXPECT_EQ(ask("POST /v1/run", R"({"code": "1", "image": "absent"})").status, 404);
}

TEST_F(Served, APauseHoldsEveryWriteThatWasAcknowledged) {
  const auto id = create();
  for (int round = 0; round < 2; ++round) {
    std::atomic<int> written = 0;
    auto writer = std::async(std::launch::async, [&] {
      while (succeeds_in(id, concat(": >", round, '-', written + 1))) ++written;
    });
    ASSERT_TRUE(eventually([&] { return written > 1; }));
    EXPECT_EQ(ask(concat("POST /sandboxes/", id, "/pause")).status, 204);
    writer.get();
    EXPECT_EQ(ask(concat("POST /sandboxes/", id, "/connect")).status, 201);
    EXPECT_TRUE(succeeds_in(id, concat("test -e ", round, '-', written.load())));
  }
}

TEST_F(Served, AStopLosesNoSandboxAndWaitsForNoReaderOfTheLog) {
  const auto id = create();
  ASSERT_TRUE(succeeds_in(id, ": >note"));
  for (int i = 0; i < 800; ++i) ASSERT_EQ(ask("GET /sandboxes/absent").status, 404);  // More than a pipe holds.
  stop(SIGTERM);
  start();
  EXPECT_EQ(ask(concat("POST /sandboxes/", id, "/connect")).status, 201);
  EXPECT_TRUE(succeeds_in(id, "test -e note"));
  ask("DELETE /sandboxes/" + id);
}

TEST_F(Served, ACrashEndsItsSandboxesAndLeavesTheirLastPause) {
  const auto paused_once = create(), never_paused = create();
  ASSERT_TRUE(succeeds_in(paused_once, ": >before"));
  ask(concat("POST /sandboxes/", paused_once, "/pause"));
  ask(concat("POST /sandboxes/", paused_once, "/connect"));
  stop(SIGKILL);
  const auto left = live_.list();
  ASSERT_EQ(left.size(), 1U);
  EXPECT_EQ(left.front().state, Listing::State::kPaused);
  start();
  EXPECT_THAT(ask(concat("POST /v1/sandboxes/", paused_once, "/run"), R"({"command": "true"})").body,
              HasSubstr("last pause"));
  EXPECT_THAT(ask(concat("POST /sandboxes/", paused_once, "/connect")).body, HasSubstr(R"("reverted":true)"));
  EXPECT_THAT(stop(SIGTERM), HasSubstr(R"("event":"reverted")"));

  // Where the first release's server kept it.
  std::filesystem::create_directory(suite_home() + "/saved", suite_home());
  std::filesystem::rename(concat(suite_home(), "/paused/", paused_once),
                          concat(suite_home(), "/saved/paused-", paused_once));
  start();
  EXPECT_EQ(state_of(never_paused), "gone");
  EXPECT_EQ(ask(concat("POST /sandboxes/", paused_once, "/connect")).status, 201);
  EXPECT_TRUE(succeeds_in(paused_once, "test -e before"));
  EXPECT_EQ(ask("DELETE /sandboxes/" + paused_once).status, 204);
  EXPECT_THAT(live_.list(), IsEmpty());
}

}  // namespace
}  // namespace thaw::test
