#include "sandbox/guest.h"

#include <algorithm>

#include "base/units.h"

namespace thaw {
namespace {

// Less leaves no room for an interpreter beside the kernel.
constexpr std::uint64_t kMinMemory = 64 * kMiB;

std::uint32_t checked_cpus(std::uint32_t cpus) {
  if (cpus == 0 || cpus > monitor::kMaxCpus) throw BadInput{"--cpus: give a number from 1 to ", monitor::kMaxCpus};
  return cpus;
}

std::uint64_t checked_memory(std::uint64_t bytes) {
  if (bytes < kMinMemory || bytes > monitor::kMaxMemory) {
    throw BadInput{"--memory: give a size from ", format_size(kMinMemory), " to ", format_size(monitor::kMaxMemory)};
  }
  return round_up(bytes, monitor::kMemoryStep);
}

Tuning checked_tuning(Tuning tuning) {
  for (const auto& name : tuning.without) {
    if (std::ranges::count(monitor::kTechniques, name, &monitor::Technique::name) == 0) {
      throw BadInput{"there is no technique ", quote(name), "; see thaw-vmm --help"};
    }
  }
  return tuning;
}

std::vector<Argument> with_common(const GuestSpec& spec, std::vector<Argument> arguments) {
  arguments.push_back({"--kvm=fd:", spec.kvm.get()});
  arguments.push_back({"--ro-disk=fd:", spec.image.file.get()});
  for (const auto& technique : spec.tuning.without) arguments.push_back({"--without=" + technique});
  return arguments;
}

std::vector<Argument> boot_arguments(const GuestSpec& spec) {
  return with_common(spec, {{"--kernel=fd:", spec.kernel.file.get()},
                            {"--initrd=fd:", spec.initrd.file.get()},
                            {concat("--cmdline=", kKernelArguments)},
                            {concat("--cpus=", spec.cpus)},
                            {concat("--memory=", format_size(spec.memory_bytes))}});
}

std::vector<Argument> restore_arguments(const GuestSpec& spec, const SnapshotFiles& snapshot) {
  auto arguments =
      with_common(spec, {{"--state=fd:", snapshot.state.get()}, {"--memory-file=fd:", snapshot.memory.get()}});
  if (!snapshot.working_set) {
    arguments.push_back({"--probe"});
  } else if (spec.tuning.memory == Tuning::Memory::kPrefetched) {
    arguments.push_back({"--working-set=fd:", snapshot.working_set.get()});
  } else if (spec.tuning.memory == Tuning::Memory::kEager) {
    arguments.push_back({"--eager"});
  }
  return arguments;
}

Clock::time_point at_ns(std::int64_t nanoseconds) { return Clock::time_point{std::chrono::nanoseconds{nanoseconds}}; }

GuestClock clock_from(const monitor::TscReading& reading) {
  return [reading](std::uint64_t tsc) {
    const auto since =
        static_cast<double>(static_cast<std::int64_t>(tsc - reading.tsc)) * 1e6 / std::max(reading.khz, 1U);
    // Neither number is trusted, so the sum must not leave the clock's range.
    return at_ns(static_cast<std::int64_t>(std::clamp(static_cast<double>(reading.host_ns) + since, 0.0, 0x1p62)));
  };
}

std::vector<Phase> phases_of(const monitor::Timeline& steps, Clock::time_point requested, Clock::time_point spawned) {
  std::vector<Phase> phases{{"prepare", requested, spawned}};
  const auto now = Clock::now();
  for (const auto& [name, end] : {std::pair{"spawn", steps.entered},
                                  {"KVM set-up", steps.kvm_set_up},
                                  {"memory", steps.memory_ready},
                                  {"state", steps.state_set},
                                  {"first instruction", steps.running}}) {
    const auto start = phases.back().end;
    phases.push_back({name, start, std::clamp(at_ns(end), start, now)});
  }
  return phases;
}

}  // namespace

// In this order, a mistake in the request is named even on a host that cannot run it.
GuestSpec::GuestSpec(const SandboxOptions& options)
    : cpus{checked_cpus(options.cpus)},
      memory_bytes{checked_memory(options.memory_bytes)},
      tuning{checked_tuning(options.tuning)},
      installation{options.locations},
      image{installation.image(options.image)},
      kernel{installation.kernel()},
      initrd{installation.initrd()},
      monitor{installation.monitor()},
      kvm{open_kvm(cpu)} {}

Guest::Guest(const GuestSpec& spec, std::vector<Argument> arguments, InitClient::Connection connection,
             Clock::time_point requested)
    : monitor_{spec.monitor, std::move(arguments)},
      init_{{.socket = monitor_.channel(),
             .kill = [this] { monitor_.kill(); },
             .last_words = [this] { return monitor_.last_words(); },
             .clock = clock_from(monitor_.started().clock)},
            connection},
      phases_{phases_of(monitor_.started().timeline, requested, spawned_)} {}

Guest::Guest(const GuestSpec& spec, Clock::time_point requested)
    : Guest{spec, boot_arguments(spec), InitClient::Connection::kNew, requested} {
  init_.await_greeting();
  phases_.push_back({"boot", phases_.back().end, Clock::now()});
  init_.wake(requested);
}

Guest::Guest(const GuestSpec& spec, const SnapshotFiles& snapshot, Clock::time_point requested)
    : Guest{spec, restore_arguments(spec, snapshot), InitClient::Connection::kRestored, requested} {
  init_.wake(requested);
}

}  // namespace thaw
