#include "bench/system.h"

#include <fcntl.h>

#include <filesystem>

#include "base/io.h"
#include "base/units.h"
#include "sandbox/vm/templates.h"

namespace thaw::bench {
namespace {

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
