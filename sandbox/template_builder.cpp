#include "sandbox/template_builder.h"

#include <fcntl.h>

namespace thaw {
namespace {

constexpr std::chrono::minutes kStepTimeout{5};

// A program that fails, or that the image lacks, is merely not warm.
void run_step(Guest& guest, std::vector<std::string> argv) {
  const auto outcome = guest.start({.argv = std::move(argv), .timeout = kStepTimeout}).wait();
  if (!outcome.failure.empty()) throw std::runtime_error{"cannot build a template: " + outcome.failure};
}

// What these read is in the guest's page cache, and so shared by all clones.
void warm_up(Guest& guest) {
  guest.write_file("/tmp/warm-up", "\n", 0644);
  run_step(guest, {"python3", "-c", "pass"});
  run_step(guest, {"bash", "-c", "rm /tmp/warm-up"});
  run_step(guest, {"true"});
}

UniqueFd copy_of(const UniqueFd& fd) { return UniqueFd{check(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 0), "dup")}; }

}  // namespace

void build_template(const GuestSpec& spec, const SnapshotFiles& files) {
  {
    Guest original{spec, Clock::now()};
    warm_up(original);
    original.snapshot(files);
  }
  Guest probe{spec, {.state = copy_of(files.state), .memory = copy_of(files.memory)}, Clock::now()};
  run_step(probe, {"true"});
  probe.record_working_set(files.working_set.get());
}

}  // namespace thaw
