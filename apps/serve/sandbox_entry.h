#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "apps/serve/launcher.h"
#include "apps/serve/record_store.h"

namespace thaw::serve {

struct UsageSample {
  Moment time;
  Usage usage;
  double cpu_percent = 0;  // Of all its CPUs, since the sample before.
};

// A sandbox that clients know by its id: running, paused, or over. Any thread may use it.
// Its changes of state take turns, and throw http::Error if the state is not theirs.
class SandboxEntry {
 public:
  enum class State { kRunning, kPaused, kOver };
  static constexpr std::chrono::seconds kUsualTimeout{300};

  // Without a machine, it is paused.
  SandboxEntry(Launcher& launcher, RecordStore& records, Description description,
               std::shared_ptr<RunningSandbox> machine);

  const std::string& id() const { return id_; }
  State state() const;
  Description describe() const;

  // `use` gets the description under a lock, so it must not block.
  auto with_description(const auto& use) {
    const std::lock_guard lock{mutex_};
    return use(description_);
  }

  // For a request to the guest, which may resume it. Throws `sandbox_gone`.
  std::shared_ptr<RunningSandbox> machine();

  void set_timeout(std::chrono::seconds timeout);
  void set_network(const NetworkRestriction& restriction);
  void pause();
  bool connect(std::chrono::seconds timeout);  // Never shortens its life. Returns whether it was paused.
  bool kill();                                 // Returns false if it was over already.
  void snapshot(const std::string& name);
  std::pair<std::vector<std::shared_ptr<RunningSandbox>>, Description> fork(unsigned count);
  std::vector<UsageSample> sample_usage();  // With those that were taken before.

  // Whether its time is up, or its guest has failed. `expire` then pauses or ends it.
  bool is_due() const;
  void expire();
  // For the server's stop. It is paused if it has been before, or is to be at its timeout.
  void close();

  std::atomic<bool> is_expiring = false;

 private:
  std::shared_ptr<RunningSandbox> running() const;
  Description for_a_copy(const RunningSandbox& machine) const;
  void pause_locked();
  void resume_locked(std::chrono::seconds timeout);
  void release(State next);

  Launcher& launcher_;
  RecordStore& records_;
  const std::string id_;

  std::mutex transition_;  // Taken before `mutex_`.
  std::deque<UsageSample> samples_;

  mutable std::mutex mutex_;
  Description description_;
  std::shared_ptr<RunningSandbox> machine_;
  State state_;
};

http::Error no_such_sandbox(std::string_view id);
inline http::Error sandbox_paused() { return {409, "the sandbox is paused; connect to it first"}; }

}  // namespace thaw::serve
