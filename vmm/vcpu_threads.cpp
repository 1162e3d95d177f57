#include "vmm/vcpu_threads.h"

#include <pthread.h>

#include <csignal>

#include "base/error.h"

namespace thaw {
namespace {

// Its only work is to make KVM_RUN return.
constexpr int kKickSignal = SIGUSR2;

VcpuExit run_once(Vcpu& vcpu) {
  try {
    return vcpu.run();
  } catch (const std::system_error& error) {
    return {.kind = VcpuExit::Kind::kFailure, .failure = error.what()};
  }
}

}  // namespace

VcpuThreads::VcpuThreads(std::span<Vcpu> vcpus, const std::function<void()>& begin, Handler handler)
    : vcpus_{vcpus}, handler_{std::move(handler)} {
  struct sigaction action{};
  action.sa_handler = [](int) {};
  check(::sigaction(kKickSignal, &action, nullptr), "sigaction");
  sigset_t kick;
  ::sigemptyset(&kick);
  ::sigaddset(&kick, kKickSignal);
  ::pthread_sigmask(SIG_UNBLOCK, &kick, nullptr);
  try {
    for (auto& vcpu : vcpus_) {
      threads_.emplace_back([this, &vcpu, begin] {
        if (!obey()) return;
        if (&vcpu == vcpus_.data()) begin();
        run(vcpu);
      });
    }
  } catch (...) {
    end();
    throw;
  }
}

VcpuThreads::~VcpuThreads() { end(); }

void VcpuThreads::end() {
  give(Order::kEnd);
  for (auto& thread : threads_) thread.join();
}

void VcpuThreads::give(Order order) {
  const std::lock_guard held{mutex_};
  order_ = order;
  // The flag stops a vCPU that is about to enter the guest, and the signal one that is inside.
  for (auto& vcpu : vcpus_) vcpu.request_exit(order != Order::kRun);
  if (order != Order::kRun) {
    for (auto& thread : threads_) ::pthread_kill(thread.native_handle(), kKickSignal);
  }
  changed_.notify_all();
}

void VcpuThreads::pause() {
  give(Order::kPause);
  std::unique_lock held{mutex_};
  changed_.wait(held, [this] { return resting_ == threads_.size(); });
}

void VcpuThreads::resume() { give(Order::kRun); }

void VcpuThreads::run(Vcpu& vcpu) {
  for (bool go_on = true; go_on;) {
    const auto exit = run_once(vcpu);
    go_on = exit.kind == VcpuExit::Kind::kInterrupted ? obey() : handler_(exit);
  }
  std::unique_lock held{mutex_};
  ++resting_;
  changed_.notify_all();
  changed_.wait(held, [this] { return order_ == Order::kEnd; });  // In the jail, no thread may end by itself.
}

bool VcpuThreads::obey() {
  std::unique_lock held{mutex_};
  ++resting_;
  changed_.notify_all();
  changed_.wait(held, [this] { return order_ != Order::kPause; });
  --resting_;
  return order_ == Order::kRun;
}

}  // namespace thaw
