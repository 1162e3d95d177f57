#include "bench/system.h"

#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "base/io.h"
#include "base/units.h"
#include "sandbox/vm/templates.h"

namespace thaw::bench {
namespace {

UniqueFd count_tracepoint(std::string_view name) {
  perf_event_attr event{.type = PERF_TYPE_TRACEPOINT, .size = sizeof event};
  event.config = std::stoull(read_file(concat("/sys/kernel/tracing/events/kvm/", name, "/id"), kKiB));
  event.inherit = 1;
  const auto fd = ::syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
  return UniqueFd{static_cast<int>(check(fd, "cannot count ", name))};
}

std::uint64_t count_of(const UniqueFd& event) {
  std::uint64_t count = 0;
  check(::read(event.get(), &count, sizeof count), "reading a count of VM exits");
  return count;
}

class ThawInstance final : public Instance {
 public:
  explicit ThawInstance(std::unique_ptr<Vm> guest) : vm_{std::move(guest)} {}

  InitClient& init() override { return vm_->init(); }
  pid_t pid() override { return vm_->monitor().pid(); }
  std::vector<Phase> phases() override { return vm_->phases(); }

  void snapshot(const std::string& folder) override {
    vm_->monitor().snapshot(open_file(folder + "/state", O_WRONLY | O_CREAT).get(),
                            open_file(folder + "/changes", O_WRONLY | O_CREAT).get(),
                            open_file(folder + "/memory", O_WRONLY | O_CREAT).get());
  }

 private:
  std::unique_ptr<Vm> vm_;
};

// Takes the steps of Sandbox's constructor, so that all of a real request is on the clock.
class Thaw final : public System {
 public:
  std::string name() const override { return "thaw"; }
  std::string version() const override { return THAW_VERSION; }

  std::unique_ptr<Instance> boot(const SandboxOptions& options, Purpose /*purpose*/) override {
    const auto requested = Clock::now();
    return std::make_unique<ThawInstance>(std::make_unique<Vm>(VmSpec{options}, requested));
  }

  std::string prepare(const SandboxOptions& options) override {
    restore(options);
    const VmSpec spec{options};
    return template_cache(spec.installation).path(template_name(spec));
  }

  std::unique_ptr<Instance> restore(const SandboxOptions& options) override {
    const auto requested = Clock::now();
    return std::make_unique<ThawInstance>(clone_template(VmSpec{options}, options.workload, requested, {}));
  }
};

}  // namespace

Stopwatch::Stopwatch(Mode mode) {
  if (mode == Mode::kTime) return;
  counters_.push_back({kVmExits, count_tracepoint("kvm_exit")});
  counters_.push_back({kUserExits, count_tracepoint("kvm_userspace_exit")});
  counters_.push_back({"guest_faults", count_tracepoint("kvm_page_fault")});
}

Clock::time_point Stopwatch::start() {
  for (auto& counter : counters_) counter.at_start = count_of(counter.event);
  return started_ = Clock::now();
}

Sample Stopwatch::stop() const {
  Sample sample{.ms = to_ms(Clock::now() - started_)};
  for (const auto& counter : counters_) {
    sample.exits.emplace_back(counter.figure, count_of(counter.event) - counter.at_start);
  }
  return sample;
}

std::string System::snapshot_folder(const SandboxOptions& options) const {
  return concat(options.locations.home, '/', name(), '-', options.cpus, '-', format_size(options.memory_bytes));
}

std::string System::prepare(const SandboxOptions& options) {
  auto folder = snapshot_folder(options);
  if (std::filesystem::create_directory(folder)) {
    const auto original = boot(options, Purpose::kSnapshot);
    warm_up(original->init(), options.memory_bytes);
    original->settle();
    original->snapshot(folder);
  }
  return folder;
}

std::unique_ptr<System> make_thaw() { return std::make_unique<Thaw>(); }

Outcome require_success(Outcome outcome) {
  if (outcome.shell_code() == 0) return outcome;
  throw std::runtime_error{concat("the command ended with code ", outcome.shell_code(), " (",
                                  status_name(outcome.status), outcome.failure.empty() ? "" : ": ", outcome.failure,
                                  ")")};
}

}  // namespace thaw::bench
