#include "apps/serve/routes/call.h"

#include "base/io.h"

namespace thaw::serve {

DisconnectWatcher::DisconnectWatcher(http::Exchange& exchange, Clock::duration interval, std::function<void(bool)> tick)
    : thread_{[this, &exchange, interval, tick = std::move(tick)] {
        using enum http::Exchange::Woken;
        try {
          auto woken = kLate;
          while (woken == kLate) {
            woken = exchange.await(done_.fd(), Clock::now() + interval);
            if (woken == kReady) return;
            tick(woken != kLate);
          }
          while (!becomes_readable(done_.fd(), Clock::now() + interval)) tick(true);
        } catch (const std::exception&) {
          exchange.cut();
        }
      }} {}

DisconnectWatcher::~DisconnectWatcher() {
  done_.raise();
  thread_.join();
}

void Call::reply(int status, const Json& body, http::Pairs headers) const {
  exchange.reply(status, "application/json", dump(body), std::move(headers));
}

SandboxEntry& Call::find_subject() {
  sandbox = services.registry.find(subject);
  if (!sandbox || sandbox->state() == SandboxEntry::State::kOver) throw no_such_sandbox(subject);
  return *sandbox;
}

void Call::take_guest_slot() {
  slots.second = services.guest_requests.take();
  if (!slots.second) throw http::Error{429, "the sandboxes have ", Services::kMaxGuestRequests, " requests under way"};
}

void Call::enter(std::shared_ptr<RunningSandbox> running) {
  machine = std::move(running);
  exchange.stop_with(machine->ended());
  slots.first = machine->requests.take();
  if (!slots.first) throw http::Error{429, "the sandbox has ", RunningSandbox::kMaxRequests, " requests under way"};
  take_guest_slot();
}

bool Call::signal_as_root(int pid, int number) const {
  const Command kill{.argv = {"/bin/sh", "-c", concat("kill -", number, ' ', pid)}, .user = "root", .workdir = "/"};
  auto process = machine->handle().start(kill);
  return process.wait().shell_code() == 0;
}

void Call::in_background(std::function<void()> task) const {
  const auto held =
      std::make_shared<std::pair<std::shared_ptr<RunningSandbox>, Quota::Slot>>(machine, machine->take_stream());
  if (services.background.try_run([held, task = std::move(task)] { task(); })) return;
  throw http::Error{429, "the server has ", Services::kMaxBackground, " commands and watches, which is the limit"};
}

}  // namespace thaw::serve
