#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <stop_token>
#include <string>

namespace thaw::mcp {

// Runs the tasks of one lane in their order, and different lanes at once. A lane has a thread while it has tasks.
class Lanes {
 public:
  using Work = std::function<void(const std::stop_token&)>;  // Must not throw.

  Lanes() = default;
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();  // Waits for all tasks.

  // Throws RequestError if too many are waiting.
  void add(const std::string& lane, const std::string& id, Work work);

  // One that has not begun never does.
  void cancel(const std::string& id);

 private:
  struct Task {
    std::string lane, id;
    Work work;
    std::stop_source stop;
  };

  void drain(const std::string& lane);

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::list<Task> tasks_;  // The first of each lane is running.
};

}  // namespace thaw::mcp
