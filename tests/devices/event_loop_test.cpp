#include "devices/event_loop.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/io.h"
#include "base/text.h"
#include "base/units.h"
#include "tests/support/program.h"

namespace thaw::test {
namespace {

bool sleeps(pid_t thread) {
  return read_file(concat("/proc/self/task/", thread, "/stat"), kPageSize).find(") S ") != std::string::npos;
}

TEST(EventLoop, ABusyDeviceDoesNotShutOutAThreadThatWaits) {
  EventLoop loop;
  for (int round = 0; round < 10; ++round) {
    auto held = loop.lock();
    std::atomic<pid_t> waiter_id = 0;
    bool had_its_turn = false;
    std::thread waiter{[&] {
      waiter_id = ::gettid();
      const auto turn = loop.lock();
      had_its_turn = true;
    }};
    EXPECT_TRUE(eventually([&] { return waiter_id != 0 && sleeps(waiter_id); }));
    held.unlock();
    held = loop.lock();
    EXPECT_TRUE(had_its_turn);
    held.unlock();
    waiter.join();
  }
}

}  // namespace
}  // namespace thaw::test
