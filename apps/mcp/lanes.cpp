#include "apps/mcp/lanes.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.h"

namespace thaw::mcp {

Lanes::~Lanes() {
  std::unique_lock held{mutex_};
  emptied_.wait(held, [this] { return tasks_.empty(); });
}

void Lanes::add(const std::string& lane, const std::string& id, Work work) {
  constexpr std::size_t kMostTasks = 64;
  const std::lock_guard held{mutex_};
  if (tasks_.size() == kMostTasks)
    throw RequestError{"there are ", kMostTasks, " calls under way; wait for their answers"};
  std::list<Task> added{{.lane = lane, .id = id, .work = std::move(work)}};
  // The thread waits for the lock. If it cannot be started, no task is left without one.
  if (std::ranges::count(tasks_, lane, &Task::lane) == 0) std::thread{[this, lane] { drain(lane); }}.detach();
  tasks_.splice(tasks_.end(), added);
}

void Lanes::cancel(const std::string& id) {
  const std::lock_guard held{mutex_};
  for (auto& task : tasks_) {
    if (task.id == id) task.stop.request_stop();
  }
}

void Lanes::drain(const std::string& lane) {
  std::unique_lock held{mutex_};
  const auto first = [&] { return std::ranges::find(tasks_, lane, &Task::lane); };
  for (auto task = first(); task != tasks_.end(); task = first()) {
    held.unlock();
    if (const auto work = std::exchange(task->work, {}); !task->stop.stop_requested()) work(task->stop.get_token());
    held.lock();
    tasks_.erase(task);
  }
  emptied_.notify_all();
}

}  // namespace thaw::mcp
