#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "vmm/kvm/vcpu.h"

namespace thaw {

// Runs each vCPU on a thread of its own. One other thread pauses and resumes them.
class VcpuThreads {
 public:
  // Called on a vCPU's thread for each exit. Returning false stops that vCPU for good.
  using Handler = std::function<bool(const VcpuExit&)>;

  // They wait for `resume`. The first vCPU's thread calls `begin` before it runs.
  VcpuThreads(std::span<Vcpu> vcpus, const std::function<void()>& begin, Handler handler);
  VcpuThreads(const VcpuThreads&) = delete;
  VcpuThreads& operator=(const VcpuThreads&) = delete;
  ~VcpuThreads();

  // Returns when each vCPU has finished its last device access and left the guest, so that its state is whole.
  void pause();
  void resume();

 private:
  enum class Order { kRun, kPause, kEnd };

  void give(Order order);
  void end();
  void run(Vcpu& vcpu);
  bool obey();

  std::span<Vcpu> vcpus_;
  Handler handler_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Order order_ = Order::kPause;
  std::size_t resting_ = 0;  // Paused or ended.
  std::vector<std::thread> threads_;
};

}  // namespace thaw
