#include "apps/mcp/lanes.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.h"

namespace thaw::mcp {

Lanes::~Lanes() {
  std::unique_lock held{mutex_};
  emptied_.wait(held, [this] { return jobs_.empty(); });
}

void Lanes::add(const std::string& lane, const std::string& id, Work work) {
  constexpr std::size_t kMostJobs = 64;
  const std::lock_guard held{mutex_};
  if (jobs_.size() == kMostJobs) throw BadInput{"there are ", kMostJobs, " calls under way; wait for their answers"};
  std::list<Job> added{{.lane = lane, .id = id, .work = std::move(work)}};
  // The thread waits for the lock. If it cannot be started, no job is left without one.
  if (std::ranges::count(jobs_, lane, &Job::lane) == 0) std::thread{[this, lane] { drain(lane); }}.detach();
  jobs_.splice(jobs_.end(), added);
}

void Lanes::cancel(const std::string& id) {
  const std::lock_guard held{mutex_};
  for (auto& job : jobs_) {
    if (job.id == id) job.stop.request_stop();
  }
}

void Lanes::drain(const std::string& lane) {
  std::unique_lock held{mutex_};
  const auto first = [&] { return std::ranges::find(jobs_, lane, &Job::lane); };
  for (auto job = first(); job != jobs_.end(); job = first()) {
    held.unlock();
    if (const auto work = std::exchange(job->work, {}); !job->stop.stop_requested()) work(job->stop.get_token());
    held.lock();
    jobs_.erase(job);
  }
  emptied_.notify_all();
}

}  // namespace thaw::mcp
