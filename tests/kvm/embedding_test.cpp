#include <csignal>
#include <future>
#include <memory>

#include "tests/kvm/support.h"
#include "thaw/request.h"
#include "thaw/thaw.h"

namespace thaw::test {
namespace {

Ran run_example(std::string_view name) {
  return run_program(
      {"env", "THAW_PREFIX=" + built(""), "THAW_HOME=" + suite_home(), built(concat("examples/", name))});
}

std::string text_of(char* given) {
  const std::unique_ptr<char, decltype(&thaw_free)> owner{given, thaw_free};
  return given == nullptr ? concat("failed: ", thaw_error()) : given;
}

std::vector<std::pair<sighandler_t, int>> signal_state() {
  sigset_t mask;
  ::pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  std::vector<std::pair<sighandler_t, int>> state;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    state.emplace_back(action.sa_handler, ::sigismember(&mask, number));
  }
  return state;
}

TEST(Embedding, TheCppExample) {
  const auto ran = run_example("embed-cpp");
  EXPECT_EQ(ran.out, "copy: 7\noriginal: 6\nerror: ZeroDivisionError\n") << ran.err;
}

TEST(Embedding, ThePoolExample) {
  const auto ran = run_example("pool-cpp");
  EXPECT_EQ(ran.out, "1\n4\n9\nValueError\n") << ran.err;
}

TEST(Embedding, TheCExample) {
  const auto ran = run_example("embed-c");
  EXPECT_THAT(ran.out, StartsWith("6\n{\"status\":\"exited\",\"exit_code\":0,")) << ran.err;
}

TEST(Embedding, ThreadsShareASandboxAndSignalsAreLeftAlone) {
  std::signal(SIGPIPE, SIG_DFL);  // Other tests ignore it, which would hide the library doing so.
  const auto before = signal_state();
  const auto options =
      concat(R"({"pool_size": 1, "memory": "128M", "prefix": ")", built(""), R"(", "home": ")", suite_home(), "\"}");
  const std::unique_ptr<thaw_pool, decltype(&thaw_pool_free)> pool{thaw_pool_create(options.c_str()), thaw_pool_free};
  ASSERT_TRUE(pool) << thaw_error();
  EXPECT_THAT(text_of(thaw_pool_run(pool.get(), R"({"command": ["cat"], "stdin": "hi"})")),
              HasSubstr(R"("stdout":"hi")"));

  auto* sandbox = thaw_pool_take(pool.get());
  ASSERT_NE(sandbox, nullptr) << thaw_error();
  const auto count_to = [sandbox](int number) {
    const auto name = concat("file", number), request = concat(R"({"command": "seq )", number, " >", name, "\"}");
    text_of(thaw_sandbox_run(sandbox, request.c_str()));
    return text_of(thaw_sandbox_read_file(sandbox, name.c_str(), nullptr));
  };
  std::vector<std::future<std::string>> counts;
  for (const int number : {1, 2, 3, 4}) counts.push_back(std::async(std::launch::async, count_to, number));
  for (std::size_t i = 0; i < counts.size(); ++i) EXPECT_EQ(counts[i].get(), std::string("1\n2\n3\n4\n", 2 * (i + 1)));
  EXPECT_EQ(signal_state(), before);
  thaw_sandbox_free(sandbox);
}

TEST(Embedding, AStopKillsACommandAndInterruptsACell) {
  Sandbox sandbox{test_options()};
  const auto stopped = [&](Command command) {
    std::stop_source stop;
    return run(sandbox, {.command = std::move(command)},
               {.on_output = [&](const Output&) { stop.request_stop(); }, .stop = stop.get_token()});
  };
  EXPECT_EQ(stopped(shell("echo begun; sleep 1000")).signal, SIGKILL);
  const auto cell = stopped({.code = Code{"import time; x = 5; print(1); time.sleep(1000)"}, .context = "default"});
  EXPECT_EQ(cell.error.value().type, "KeyboardInterrupt");
  EXPECT_EQ(sandbox.eval("print(x)").out.data, "5\n");

  EXPECT_EQ(kind_thrown_by([&] { sandbox.read_file("absent"); }), ErrorKind::kNotFound);
  EXPECT_EQ(kind_thrown_by([&] { sandbox.write_file("/etc/a", ""); }), ErrorKind::kRequest);
  sandbox.with({}).close();
  EXPECT_THROW(sandbox.read_file("absent"), GuestError);
}

TEST(Embedding, AHandlerThatThrowsEndsARunWhoseInputIsStuck) {
  const Request request{test_options(), shell("echo out; sleep 1000"), {}, std::string(16 << 20, 'x')};
  const auto refuse = [](const Output&) { throw std::runtime_error{"refused"}; };
  EXPECT_EQ(error_of([&] { run(request, {.on_output = refuse}); }), "refused");
}

}  // namespace
}  // namespace thaw::test
