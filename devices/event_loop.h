#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "base/unique_fd.h"

namespace thaw {

// Waits for the host's descriptors on behalf of the devices.
//
// One lock guards all device state. Handlers run with it held, and a vCPU takes it for each access to a device.
class EventLoop {
 public:
  using Handler = std::function<void()>;

  EventLoop();
  ~EventLoop();

  // Whoever is next waits inside the turnstile, so a thread that lets go cannot take the lock straight back.
  // A guest that keeps a device busy could otherwise shut out a snapshot.
  [[nodiscard]] std::unique_lock<std::mutex> lock() {
    const std::lock_guard next{turnstile_};
    return std::unique_lock{mutex_};
  }
  void post(Handler handler);

  void run();  // Until `stop`.
  void stop();
  void run_ready();  // Until nothing is ready.

 private:
  friend class Watched;
  struct Context;

  std::mutex turnstile_, mutex_;
  std::unique_ptr<Context> context_;
};

// An owned, non-blocking descriptor. Use it, and destroy it, with the loop's lock held; no handler runs after that.
class Watched {
 public:
  enum class Until { kReadable, kWritable, kHungUp };

  Watched(EventLoop& loop, UniqueFd fd);
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched();

  int fd() const { return fd_; }

  // Calls `handler` once. Does nothing while such a wait is already pending.
  void wait(Until until, EventLoop::Handler handler);

 private:
  struct Shared;

  EventLoop& loop_;
  int fd_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace thaw
