#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>

namespace thaw::http {

// Threads for calls that block. They are made when needed, up to a limit, and end when they have long been idle.
class Workers {
 public:
  explicit Workers(std::size_t limit) : limit_{limit} {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();  // Waits for the tasks.

  // Returns false if all are busy: no task waits for another. A task must not throw.
  bool try_run(std::function<void()> task);

 private:
  void work();

  const std::size_t limit_;
  std::mutex mutex_;
  std::condition_variable has_task_, has_left_;
  std::deque<std::function<void()>> tasks_;
  std::size_t threads_ = 0, unfinished_ = 0;
  bool closed_ = false;
};

}  // namespace thaw::http
