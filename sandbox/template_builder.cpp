#include "sandbox/template_builder.h"

#include <fcntl.h>

namespace thaw {
namespace {

constexpr std::chrono::minutes kStepTimeout{5};

// A program that fails, or that the image lacks, is merely not warm.
void run_step(InitClient& init, std::vector<std::string> argv) {
  const auto outcome = init.start({.argv = std::move(argv), .timeout = kStepTimeout}).wait();
  if (!outcome.failure.empty()) throw std::runtime_error{"cannot build a template: " + outcome.failure};
}

UniqueFd copy_of(const UniqueFd& fd) { return UniqueFd{check(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 0), "dup")}; }

}  // namespace

// What these read is in the guest's page cache, and so shared by all clones.
void warm_up(InitClient& init) {
  // Read before any process has run, these lie side by side in the guest's memory, with no page between them that a
  // clone will write. The large one comes first, to fill the gaps that the boot has left.
  init.preload({"/usr/bin/python3", "/lib64/ld-linux-x86-64.so.2", "/etc/ld.so.cache",
                "/lib/x86_64-linux-gnu/libc.so.6", "/bin/true", "/bin/sh", "/bin/bash",
                "/lib/x86_64-linux-gnu/libtinfo.so.6", "/lib/x86_64-linux-gnu/libm.so.6"});
  init.write_file("/tmp/warm-up", "\n", 0644);
  run_step(init, {"python3", "-c", "pass"});
  run_step(init, {"bash", "-c", "rm /tmp/warm-up"});
  run_step(init, {"sh", "-c", "/bin/true"});
  run_step(init, {"true"});
  init.sync();
  std::this_thread::sleep_for(kSettleTime);
}

void build_template(const GuestSpec& spec, const SnapshotFiles& files) {
  {
    Guest original{spec, Clock::now()};
    warm_up(original.init());
    original.monitor().snapshot(files.state.get(), files.memory.get());
  }
  Guest probe{spec, {.state = copy_of(files.state), .memory = copy_of(files.memory)}, Clock::now()};
  run_step(probe.init(), {"/bin/true"});
  probe.monitor().record_working_set(files.working_set.get());
}

}  // namespace thaw
