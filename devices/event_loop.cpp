#include "devices/event_loop.h"

#include <array>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>

#include "base/io.h"

namespace thaw {

struct EventLoop::Context {
  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{io.get_executor()};
  // asio would make its epoll instance with the first descriptor, which may be after the jail has closed.
  asio::posix::stream_descriptor first{io};
};

EventLoop::EventLoop() : context_{std::make_unique<Context>()} {}
EventLoop::~EventLoop() = default;

void EventLoop::post(Handler handler) {
  asio::post(context_->io, [this, handler = std::move(handler)] {
    const auto held = lock();
    handler();
  });
}

void EventLoop::run() { context_->io.run(); }
void EventLoop::stop() { context_->io.stop(); }
void EventLoop::run_ready() { context_->io.poll(); }

// Outlives the Watched while a handler is queued.
struct Watched::Shared {
  explicit Shared(asio::io_context& io) : descriptor{io} {}
  asio::posix::stream_descriptor descriptor;
  std::array<bool, 3> pending{};
};

Watched::Watched(EventLoop& loop, UniqueFd fd)
    : loop_{loop}, fd_{fd.get()}, shared_{std::make_shared<Shared>(loop.context_->io)} {
  set_nonblocking(fd_);
  shared_->descriptor.assign(fd_);
  fd.release();
}

// Releasing leaves epoll by name. A plain close would not, while another process shares the descriptor.
Watched::~Watched() { ::close(shared_->descriptor.release()); }

void Watched::wait(Until until, EventLoop::Handler handler) {
  using Descriptor = asio::posix::stream_descriptor;
  constexpr std::array kWaits{Descriptor::wait_read, Descriptor::wait_write, Descriptor::wait_error};
  const auto kind = static_cast<std::size_t>(until);
  if (std::exchange(shared_->pending.at(kind), true)) return;
  shared_->descriptor.async_wait(
      kWaits.at(kind), [&loop = loop_, shared = shared_, kind, handler = std::move(handler)](const asio::error_code&) {
        const auto held = loop.lock();
        if (!shared->descriptor.is_open()) return;
        shared->pending.at(kind) = false;
        handler();
      });
}

}  // namespace thaw
