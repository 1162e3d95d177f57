#include "http/workers.h"

#include <system_error>
#include <thread>

namespace thaw::http {

Workers::~Workers() {
  std::unique_lock lock{mutex_};
  closed_ = true;
  has_task_.notify_all();
  has_left_.wait(lock, [this] { return threads_ == 0; });
}

bool Workers::try_run(std::function<void()> task) {
  {
    const std::lock_guard lock{mutex_};
    if (closed_ || unfinished_ == limit_) return false;
    if (unfinished_ == threads_) {
      try {
        std::thread{[this] { work(); }}.detach();
      } catch (const std::system_error&) {
        return false;
      }
      ++threads_;
    }
    ++unfinished_;
    tasks_.push_back(std::move(task));
  }
  has_task_.notify_one();
  return true;
}

void Workers::work() {
  std::unique_lock lock{mutex_};
  while (true) {
    has_task_.wait_for(lock, std::chrono::minutes{1}, [this] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) break;
    {
      const auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
    lock.lock();
    --unfinished_;
  }
  --threads_;
  has_left_.notify_all();
}

}  // namespace thaw::http
