#include "sandbox/vm/vm.h"

#include <algorithm>

#include "base/io.h"
#include "base/units.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/vm/host_memory.h"
#include "sandbox/vm/scratch_disk.h"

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

std::uint64_t checked_disk(std::uint64_t bytes) {
  if (bytes < kMiB || bytes > 900 * kGiB) throw BadInput{"--disk: give a size from 1M to 900G"};
  return round_up(bytes, kPageSize);
}

Tuning checked_tuning(Tuning tuning) {
  for (const auto& name : tuning.without) {
    if (std::ranges::count(monitor::kTechniques, name, &monitor::Technique::name) == 0) {
      throw BadInput{"there is no technique ", quote(name), "; see thaw-vmm --help"};
    }
  }
  return tuning;
}

std::uint64_t new_disk_bytes(const VmSpec& spec) {
  return spec.disk_bytes == exec::kBootDiskBytes ? 0 : spec.disk_bytes;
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
VmSpec::VmSpec(const SandboxOptions& options, std::optional<Asset> own_image)
    : cpus{checked_cpus(options.cpus)},
      memory_bytes{checked_memory(options.memory_bytes)},
      disk_bytes{checked_disk(options.disk_bytes)},
      tuning{checked_tuning(options.tuning)},
      require_jail{options.require_jail},
      installation{options.locations},
      image{own_image ? std::move(*own_image) : installation.image(options.image)},
      kernel{installation.kernel()},
      initrd{installation.initrd()},
      image_settings{images::settings_of(options.image, image.file.get())},
      monitor{installation.monitor()},
      kvm{open_kvm(cpu)} {}

bool VmSpec::has_scratch_disk() const { return needs_scratch_disk(disk_bytes, memory_bytes); }

// What a warm-up command has written might not fit a smaller disk.
bool VmSpec::has_template_for_its_disk() const { return has_scratch_disk() || !image_settings.warm_up.command.empty(); }

// How the monitor is started, and the files that are opened only for it. What other clones use too, it gets read-only
// and with a file position of its own.
struct Vm::Launch : Monitor::Launch {
  explicit Launch(const VmSpec& spec)
      : Monitor::Launch{.program = spec.monitor,
                        .arguments = {{"--kvm=fd:", spec.kvm.get()}},
                        .bounds = jail::bounds_for(spec.cpus, spec.memory_bytes),
                        .snapshot_bytes = spec.memory_bytes} {
    require_memory_for_a_sandbox();
    give("--ro-disk=fd:", reopen_read_only(spec.image.file.get()));
    if (spec.has_scratch_disk()) {
      const auto bytes = scratch_disk_bytes(spec.disk_bytes);
      give("--scratch=fd:", nameless_file(spec.installation.scratch_folder()));
      if (jail::lies_in_memory(files.back().get())) bounds.memory_bytes += bytes;
      snapshot_bytes += bytes;
    }
    if (spec.require_jail) arguments.push_back({"--require-jail"});
    for (const auto& technique : spec.tuning.without) arguments.push_back({"--without=" + technique});
  }

  // Each disk costs a boot some time, so only a template has the spare one without a use for it.
  static Launch boot(const VmSpec& spec, Purpose purpose) {
    Launch launch{spec};
    const bool has_disk = spec.has_scratch_disk();
    if (has_disk) launch.give("--scratch-image=fd:", format_scratch_image(spec.disk_bytes));
    if (purpose == Purpose::kTemplate || !spec.mounts.empty()) launch.arguments.push_back({"--spare-disk"});
    if (purpose == Purpose::kUse) launch.give_mounts(spec);
    launch.arguments.insert(launch.arguments.end(),
                            {{"--kernel=fd:", spec.kernel.file.get()},
                             {"--initrd=fd:", spec.initrd.file.get()},
                             {concat("--cmdline=", kKernelArguments, has_disk ? " scratch=/dev/vdb" : "")},
                             {concat("--cpus=", spec.cpus)},
                             {concat("--memory=", format_size(spec.memory_bytes))}});
    return launch;
  }

  static Launch restore(const VmSpec& spec, const SnapshotFiles& snapshot, Origin origin) {
    Launch launch{spec};
    auto& words = launch.arguments;
    words.insert(words.end(), {{concat("--most-cpus=", spec.cpus)},
                               {"--most-memory=" + format_size(spec.memory_bytes)},
                               {"--most-scratch=" + format_size(scratch_disk_bytes(spec.disk_bytes))}});
    const auto share = [&](const char* option, const UniqueFd& file) {
      if (!file) return;
      if (origin != Origin::kTemplate) return launch.give(option, reopen_read_only(file.get()));
      words.push_back({option, file.get()});  // It was opened so, for this clone.
    };
    if (origin != Origin::kProbe) launch.give_mounts(spec);
    share("--state=fd:", snapshot.state);
    share("--memory-file=fd:", snapshot.memory);
    share("--changes=fd:", snapshot.changes);
    // Reading a hole of such a file fills it.
    if (jail::lies_in_memory(snapshot.memory.get())) launch.bounds.memory_bytes += spec.memory_bytes;
    if (origin == Origin::kProbe) {
      words.push_back({"--probe"});
    } else if (spec.tuning.memory == Tuning::Memory::kEager) {
      words.push_back({"--eager"});
    } else if (spec.tuning.memory == Tuning::Memory::kPrefetched) {
      share("--working-set=fd:", snapshot.working_set);
    }
    return launch;
  }

  void give_mounts(const VmSpec& spec) {
    for (const auto& file : spec.mounts) give("--spare-file=fd:", reopen_read_only(file.get()));
  }

  void give(std::string option, UniqueFd file) {
    arguments.push_back({std::move(option), files.emplace_back(std::move(file)).get()});
  }

  std::vector<UniqueFd> files;
};

Vm::Vm(const VmSpec& spec, const Launch& launch, InitClient::Connection connection, Clock::time_point requested)
    : monitor_{launch},
      init_{{.socket = monitor_.channel(),
             .kill = [this] { monitor_.stop(); },
             .stop_reason = [this] { return monitor_.stop_reason(); },
             .was_held = [this] { return was_held(); },
             .clock = clock_from(monitor_.started().clock)},
            connection},
      phases_{phases_of(monitor_.started().timeline, requested, spawned_)} {
  init_.use_environment(spec.image_settings.env);
}

Vm::Vm(const VmSpec& spec, Clock::time_point requested, Purpose purpose)
    : Vm{spec, Launch::boot(spec, purpose), InitClient::Connection::kNew, requested} {
  init_.await_greeting();
  phases_.push_back({"boot", phases_.back().end, Clock::now()});
  init_.wake(requested, purpose == Purpose::kUse || spec.has_template_for_its_disk() ? new_disk_bytes(spec) : 0);
}

Vm::Vm(const VmSpec& spec, SnapshotFiles snapshot, Origin origin, Clock::time_point requested)
    : Vm{spec, Launch::restore(spec, snapshot, origin), InitClient::Connection::kRestored, requested} {
  init_.wake(requested, origin == Origin::kSaved ? 0 : new_disk_bytes(spec));
  if (origin == Origin::kSaved) init_.flush();  // The user's processes are running already.
  restored_from_ = {.memory = std::move(snapshot.memory), .working_set = std::move(snapshot.working_set)};
}

void Vm::connect(int socket) {
  init_.flush();
  monitor_.connect(socket);
}

void Vm::snapshot(int state_file, int changes_file, int memory_file, const std::function<void()>& then) {
  init_.while_frozen([&] {
    struct Hold {
      ~Hold() { until = Clock::now(); }
      std::atomic<Clock::time_point>& until;
    } const hold{held_until_};
    held_until_ = Clock::time_point::max();
    monitor_.snapshot(state_file, changes_file, memory_file);
    if (then) then();
  });
}

}  // namespace thaw
