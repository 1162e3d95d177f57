#include "thaw/pool.h"

#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "base/quiet_thread.h"
#include "base/timeline.h"
#include "base/units.h"
#include "sandbox/live/client.h"
#include "sandbox/vm/host_memory.h"

namespace thaw {
namespace {

// On a host with one CPU, a restore or a teardown would hold up the short command that has just been given a sandbox.
// A low priority is no way out, as the monitors would inherit it.
constexpr auto kRefillDelay = std::chrono::milliseconds{10};

// Whether a sandbox that was started with one would do for the other, once it has the defaults and the network.
bool start_alike(const SandboxOptions& one, const SandboxOptions& other) {
  const auto ours = option_groups(one), theirs = option_groups(other);
  const auto& [defaults, require_jail, mounts, network, sudo] = ours.stored;
  return ours.shape == theirs.shape && ours.launch == theirs.launch && require_jail == other.require_jail &&
         sudo == other.sudo;
}

std::uint64_t guest_memory(const SandboxOptions& options) {
  if (options.from.empty()) return options.memory_bytes;
  return SnapshotStore{options.locations}.open(SnapshotKind::kSaved, options.from).manifest.options.memory_bytes;
}

// How many this process has descriptors for, with some to spare.
std::uint64_t most_sandboxes() {
  constexpr std::uint64_t kEach = 12, kSpare = 32;
  rlimit limit{};
  check(::getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  return (std::max<std::uint64_t>(limit.rlim_cur, kSpare + kEach) - kSpare) / kEach;
}

Sandbox start_locally(const SandboxOptions& options) { return Sandbox{options}; }

}  // namespace

// What stands behind both kinds of pool.
//
//   started --> idle --> taken --> spent --> torn down
//
// One thread of the pool's starts idle sandboxes and tears spent ones down. A taker that finds none starts its own.
// `used_` counts all of them, and never passes `bound_`. Each counts at least `idle_bytes_`, which also bounds
// their number by the limit on descriptors. Sandboxes are made and destroyed outside the one lock.
class PoolState : public std::enable_shared_from_this<PoolState> {
 public:
  using StartSandbox = Sandbox (*)(const SandboxOptions&);

  PoolState(StartSandbox start, const SandboxOptions& sandbox, const PoolOptions& options)
      : start_{start},
        sandbox_{sandbox},
        size_{sandbox.mounts.empty() ? options.size : 0},
        guest_bytes_{guest_memory(sandbox)},
        bound_{options.memory_bytes != 0 ? options.memory_bytes : std::max(host_memory().usable / 4 * 3, guest_bytes_)},
        idle_bytes_{std::max(kIdleSandboxBytes, bound_ / most_sandboxes())},
        workload_{sandbox.workload} {
    image_digest(sandbox);
    check_fit(guest_bytes_);
  }

  const SandboxOptions& options() const { return sandbox_; }

  std::size_t ready() const {
    const std::lock_guard lock{mutex_};
    return idle_.size();
  }

  Lease take(const SandboxOptions& wanted) {
    const bool has_our_shape = start_alike(wanted, sandbox_);
    const bool is_ours = has_our_shape && wanted.mounts.empty();  // A mount's file comes with the restore.
    const auto bytes = std::max(has_our_shape ? guest_bytes_ : guest_memory(wanted), idle_bytes_);
    check_fit(bytes);
    auto found = admit(bytes, is_ours ? std::optional{wanted.workload} : std::nullopt);
    try {
      if (found && wanted.network) found->set_network(*wanted.network);
      return {shared_from_this(), found ? found->with(wanted.defaults) : start_(wanted), bytes};
    } catch (...) {
      found.reset();
      const std::lock_guard lock{mutex_};
      release(bytes);
      throw;
    }
  }

  // For a sandbox that never comes back.
  Sandbox take_for_good(const SandboxOptions& wanted) {
    auto lease = take(wanted);
    lease.pool_.reset();
    const std::lock_guard lock{mutex_};
    used_ -= lease.bytes_;
    return std::move(lease.sandbox_);
  }

  void give_back(Sandbox sandbox, std::uint64_t bytes) {
    const std::lock_guard lock{mutex_};
    if (closed_) return;
    spent_.push_back({std::move(sandbox), bytes});
    last_use_ = Clock::now();
    work_.notify_one();
  }

  // The pool's thread.
  void refill_loop() {
    std::unique_lock lock{mutex_};
    while (!closed_) {
      const bool refills = wants_refill();
      if (!refills && spent_.empty()) {
        work_.wait(lock);
      } else if (!is_pressed(refills) && Clock::now() < last_use_ + kRefillDelay) {
        work_.wait_until(lock, last_use_ + kRefillDelay);
      } else if (refills && spent_.size() <= size_) {
        refill(lock);
      } else {
        tear_down(lock);
      }
    }
    const auto idle = std::move(idle_);
    const auto spent = std::move(spent_);
    lock.unlock();
  }

  void close() {
    const std::lock_guard lock{mutex_};
    closed_ = true;
    work_.notify_one();
  }

 private:
  struct Spent {
    Sandbox sandbox;
    std::uint64_t bytes;
  };

  void check_fit(std::uint64_t bytes) const {
    if (bytes <= bound_) return;
    throw RequestError{"a sandbox with ", format_size(bytes), " of memory can never fit in the pool's ",
                       format_size(round_down(bound_, kMiB)),
                       "; lower `memory_bytes`, or raise `PoolOptions::memory_bytes`"};
  }

  // Counts `bytes` as used, in the order of asking, so that small sandboxes cannot starve a large one.
  // With a workload, the caller can use one that is ready.
  std::optional<Sandbox> admit(std::uint64_t bytes, std::optional<Workload> workload) {
    std::unique_lock lock{mutex_};
    const auto ticket = next_ticket_++;
    room_.wait(lock, [&] { return ticket == serving_ && make_room(bytes, workload.has_value()); });
    ++serving_;
    used_ += bytes;
    last_use_ = Clock::now();
    std::optional<Sandbox> found;
    if (workload) {
      workload_ = *workload;
      refill_failed_ = false;
      if (!idle_.empty()) {
        found = std::move(idle_.front());
        idle_.pop_front();
        used_ -= idle_bytes_;
      }
    }
    room_.notify_all();
    work_.notify_one();
    return found;
  }

  // Returns whether there is room now. If idle sandboxes are all that is in the way, one of them goes.
  bool make_room(std::uint64_t bytes, bool takes_idle) {
    while (!idle_.empty() && !idle_.front().is_running()) retire_idle();
    const std::size_t reused = takes_idle && !idle_.empty() ? 1 : 0;
    if (used_ - reused * idle_bytes_ + bytes <= bound_) return true;
    if (idle_.size() > reused && used_ - idle_.size() * idle_bytes_ + bytes <= bound_) retire_idle();
    work_.notify_one();
    return false;
  }

  void retire_idle() {
    spent_.push_back({std::move(idle_.front()), idle_bytes_});
    idle_.pop_front();
  }

  void release(std::uint64_t bytes) {
    used_ -= bytes;
    room_.notify_all();
    work_.notify_one();
  }

  bool has_waiters() const { return next_ticket_ != serving_; }

  bool wants_refill() const {
    // With one idle already, more must leave room to lease it, or the next taker would have to evict them.
    const auto needed = idle_.empty() ? idle_bytes_ : std::max(guest_bytes_, idle_bytes_);
    return idle_.size() < size_ && !refill_failed_ && !has_waiters() && used_ + needed <= bound_;
  }

  bool is_pressed(bool refills) const {
    return has_waiters() || spent_.size() > size_ || (refills && idle_.size() < size_ / 2);
  }

  // After a failure the next `take` allows one more try, so nothing spins.
  void refill(std::unique_lock<std::mutex>& lock) {
    auto options = sandbox_;
    options.defaults = {};  // Each taker brings its own, and its network.
    if (options.network) options.network = Network{};
    options.workload = workload_;
    used_ += idle_bytes_;
    lock.unlock();
    try {
      auto sandbox = start_(options);
      lock.lock();
      idle_.push_back(std::move(sandbox));
      room_.notify_all();
    } catch (const std::exception&) {
      if (!lock) lock.lock();
      refill_failed_ = true;
      release(idle_bytes_);
    }
  }

  void tear_down(std::unique_lock<std::mutex>& lock) {
    const auto bytes = spent_.front().bytes;
    {
      const auto sandbox = std::move(spent_.front().sandbox);
      spent_.pop_front();
      lock.unlock();
    }
    lock.lock();
    release(bytes);
  }

  const StartSandbox start_;
  const SandboxOptions sandbox_;
  const std::size_t size_;
  const std::uint64_t guest_bytes_, bound_, idle_bytes_;

  mutable std::mutex mutex_;
  std::condition_variable work_, room_;  // For the pool's thread, and for takers.
  std::deque<Sandbox> idle_;
  std::deque<Spent> spent_;
  std::uint64_t used_ = 0, next_ticket_ = 0, serving_ = 0;
  Workload workload_;  // The last taker's, as a guess at the next one's.
  Clock::time_point last_use_;
  bool refill_failed_ = false, closed_ = false;
};

Lease::Lease(std::shared_ptr<PoolState> pool, Sandbox sandbox, std::uint64_t bytes)
    : pool_{std::move(pool)}, sandbox_{std::move(sandbox)}, bytes_{bytes} {}

Lease& Lease::operator=(Lease&& other) noexcept {
  if (this == &other) return *this;
  give_back();
  pool_ = std::move(other.pool_);
  sandbox_ = std::move(other.sandbox_);
  bytes_ = other.bytes_;
  return *this;
}

Lease::~Lease() { give_back(); }

void Lease::give_back() {
  if (pool_) pool_->give_back(std::move(sandbox_), bytes_);
}

Pool::Pool(const SandboxOptions& sandbox, const PoolOptions& options)
    : state_{std::make_shared<PoolState>(start_locally, sandbox, options)},
      thread_{start_quiet_thread([this] { state_->refill_loop(); })} {}

Pool::~Pool() {
  state_->close();
  thread_.join();
}

Lease Pool::take() { return state_->take(state_->options()); }
Lease Pool::take(const SandboxOptions& sandbox) { return state_->take(sandbox); }
std::size_t Pool::ready() const { return state_->ready(); }

LivePool::LivePool(const SandboxOptions& sandbox, std::size_t size)
    : state_{std::make_shared<PoolState>(keeper::start_for_pool, sandbox, PoolOptions{size, INT64_MAX})},
      thread_{start_quiet_thread([this] { state_->refill_loop(); })} {}

LivePool::~LivePool() {
  state_->close();
  thread_.join();
}

Sandbox LivePool::take(const SandboxOptions& sandbox) {
  auto taken = state_->take_for_good(keeper::for_a_keeper(sandbox));
  static_cast<const keeper::KeeperBackend&>(*taken.backend_).claim(sandbox.defaults);
  return taken;
}

std::size_t LivePool::ready() const { return state_->ready(); }

}  // namespace thaw
