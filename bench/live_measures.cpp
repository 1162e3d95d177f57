#include "bench/live_measures.h"

#include <fcntl.h>

#include "base/io.h"
#include "base/units.h"
#include "bench/system.h"
#include "thaw/live.h"
#include "thaw/pool.h"

namespace thaw::bench {
namespace {

using namespace std::chrono_literals;

// For the pool to fill, or a guest to fall idle.
constexpr auto kRest = 500ms;

class ChangedSandbox {
 public:
  explicit ChangedSandbox(const SandboxOptions& options) : live{options.locations}, id{live.create(options)} {
    auto sandbox = live.attach(id);
    // It fills its buffer, and then waits for ever with a full pipe.
    const auto* script = "dd if=/dev/urandom bs=16M count=1 iflag=fullblock | { head -c 1; sleep infinity; }";
    auto holder = sandbox.start({.argv = {"sh", "-c", script}, .timeout = kForever});
    holder.read();
    holder.detach();
    std::this_thread::sleep_for(kRest);
  }

  ChangedSandbox(const ChangedSandbox&) = delete;
  ChangedSandbox& operator=(const ChangedSandbox&) = delete;
  ~ChangedSandbox() {
    try {
      for (const auto& listing : live.list()) live.remove(listing.name);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they expire.
    }
  }

  // `start` returns the id of the sandbox to run it in.
  Sample time(const char* phase, const auto& start, const Command& command) const {
    const auto began = Clock::now();
    const std::string target = start();
    const auto started = Clock::now();
    auto sandbox = live.attach(target);
    require_success(sandbox.start(command).wait());
    const auto ended = Clock::now();
    return {.ms = to_ms(ended - began),
            .phases = {{phase, to_ms(started - began)}, {"command", to_ms(ended - started)}}};
  }

  LiveSandboxes live;
  std::string id;
};

}  // namespace

Sample run_from_pool(const SandboxOptions& options, const Command& command) {
  Pool pool{options, {.size = 4}};
  std::this_thread::sleep_for(kRest);
  const auto began = Clock::now();
  auto sandbox = pool.take();
  require_success(sandbox->start(command).wait());
  return {.ms = to_ms(Clock::now() - began)};
}

Sample pause_changed(const SandboxOptions& options, const Command& /*command*/) {
  const ChangedSandbox sandbox{options};
  const auto began = Clock::now();
  sandbox.live.pause(sandbox.id);
  const auto ms = to_ms(Clock::now() - began);
  const auto changes = open_file(concat(options.locations.home, "/paused/", sandbox.id, "/changes"), O_RDONLY);
  return {.ms = ms, .figures = {{"stored_mib", static_cast<double>(file_size(changes.get())) / kMiB}}};
}

Sample resume_and_run(const SandboxOptions& options, const Command& command) {
  const ChangedSandbox sandbox{options};
  sandbox.live.pause(sandbox.id);
  std::this_thread::sleep_for(kRest);
  const auto resume = [&] {
    sandbox.live.resume(sandbox.id);
    return sandbox.id;
  };
  return sandbox.time("resume", resume, command);
}

Sample fork_and_run(const SandboxOptions& options, const Command& command) {
  const ChangedSandbox sandbox{options};
  return sandbox.time("fork", [&] { return sandbox.live.fork(sandbox.id).front(); }, command);
}

}  // namespace thaw::bench
