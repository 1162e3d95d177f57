#include "bench/measures.h"

#include <future>

#include "base/units.h"
#include "bench/peer.h"
#include "bench/probes.h"

namespace thaw::bench {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeout = 10min;
constexpr std::uint64_t kStreamBytes = 16 * kMiB, kDiskBytes = 32 * kMiB;

Outcome run(Instance& instance, Command command) {
  command.timeout = kTimeout;
  return require_success(instance.init().start(std::move(command)).wait());
}

void add_counters(Sample& sample, const Counters& now, const Counters& before = {}) {
  const auto add = [&](const char* name, double count) { sample.figures.emplace_back(name, count); };
  if (now.vm_exits) add("vm_exits", *now.vm_exits - before.vm_exits.value_or(0));
  if (now.guest_faults) add("guest_faults", *now.guest_faults - before.guest_faults.value_or(0));
  add("page_faults", now.minor_faults + now.major_faults - before.minor_faults - before.major_faults);
}

// Each phase is counted from the end of the one before, so that they add up to the whole.
void add_phases(Sample& sample, Clock::time_point& cursor, const std::vector<Phase>& phases) {
  for (const auto& phase : phases)
    sample.phases.emplace_back(phase.name, to_ms(phase.end - std::exchange(cursor, phase.end)));
}

Sample start_and_run(const auto& start, const Command& command, bool count_major_faults = false) {
  auto began = Clock::now();
  const auto instance = start();
  const auto outcome = run(*instance, command);
  Sample sample{.ms = to_ms(Clock::now() - began)};
  const auto counters = read_counters(instance->pid());
  add_counters(sample, counters);
  if (count_major_faults) sample.figures.emplace_back("major_faults", counters.major_faults);
  add_phases(sample, began, instance->phases());
  add_phases(sample, began, outcome.phases);
  return sample;
}

// Times the second of two rounds, so that the first touches of a clone's memory are left out.
Sample in_live_guest(System& system, const SandboxOptions& options, const auto& work, std::uint64_t bytes = 0) {
  const auto instance = system.restore(options);
  work(*instance);
  std::this_thread::sleep_for(50ms);
  const auto before = read_counters(instance->pid());
  const auto began = Clock::now();
  work(*instance);
  Sample sample{.ms = to_ms(Clock::now() - began)};
  if (bytes > 0) sample.figures.emplace_back("mib_per_s", static_cast<double>(bytes) / kMiB / sample.ms * 1000);
  add_counters(sample, read_counters(instance->pid()), before);
  return sample;
}

}  // namespace

Sample restore_and_run(System& system, const SandboxOptions& options, const Command& command) {
  return start_and_run([&] { return system.restore(options); }, command);
}

Sample boot_and_run(System& system, const SandboxOptions& options, const Command& command) {
  return start_and_run([&] { return system.boot(options, System::Purpose::kRun); }, command);
}

Sample run_in_live_guest(System& system, const SandboxOptions& options, const Command& command) {
  return in_live_guest(system, options, [&](Instance& instance) { run(instance, command); });
}

Sample run_whole_command(const SandboxOptions& options, const Command& command) {
  const auto monitor = Installation{options.locations}.monitor();
  std::vector<std::string> argv{monitor.substr(0, monitor.rfind('-')), "run", concat("--cpus=", options.cpus),
                                "--memory=" + format_size(options.memory_bytes), command.code ? "-c" : "--"};
  if (command.code) argv.push_back(command.code->source);
  argv.insert(argv.end(), command.argv.begin(), command.argv.end());
  const auto began = Clock::now();
  const auto ran = run_program(argv, {"THAW_HOME=" + options.locations.home});
  const auto ms = to_ms(Clock::now() - began);
  if (ran.status != 0) throw std::runtime_error{concat("thaw run ended with status ", ran.status)};
  return {.ms = ms};
}

Sample restore_from_cold_cache(System& system, const SandboxOptions& options, const Command& command) {
  const auto folder = system.prepare(options);
  evict_from_cache(folder);
  const auto before = cached_bytes(folder);
  auto sample = start_and_run([&] { return system.restore(options); }, command, true);
  // What came into the cache, so a hole that was filled with zeros counts too.
  sample.figures.emplace_back("bytes_read", cached_bytes(folder) - before);
  return sample;
}

Sample take_snapshot(System& system, const SandboxOptions& options) {
  const WorkFolder folder{options.locations.home};
  const auto instance = system.boot(options, System::Purpose::kSnapshot);
  run(*instance, {.argv = {"/bin/true"}});
  const auto before = read_counters(instance->pid());
  const auto began = Clock::now();
  instance->snapshot(folder.path());
  flush_to_disk(folder.path());
  Sample sample{.ms = to_ms(Clock::now() - began), .figures = {{"stored_mib", stored_bytes(folder.path()) / kMiB}}};
  add_counters(sample, read_counters(instance->pid()), before);
  return sample;
}

// A worker's clock stops before its thread ends, and the counts come from one more run, off the clock.
Sample run_many(System& system, const SandboxOptions& options, const Command& command, unsigned threads,
                unsigned each) {
  const auto work = [&] {
    for (unsigned done = 0; done < each; ++done) run(*system.restore(options), command);
    return Clock::now();
  };
  const auto began = Clock::now();
  std::vector<std::future<Clock::time_point>> workers(threads);
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  auto ended = began;
  for (auto& worker : workers) ended = std::max(ended, worker.get());
  Sample sample{.ms = to_ms(ended - began), .figures = restore_and_run(system, options, command).figures};
  sample.figures.emplace(sample.figures.begin(), "runs_per_s", threads * each / sample.ms * 1000);
  return sample;
}

Sample hold_idle_clones(System& system, const SandboxOptions& options, const Command& command, unsigned count) {
  std::this_thread::sleep_for(2s);  // Until the kernel has freed what earlier guests had.
  const auto available = available_memory();
  const auto began = Clock::now();
  std::vector<std::unique_ptr<Instance>> clones(count);
  for (auto& clone : clones) run(*(clone = system.restore(options)), command);
  Sample sample{.ms = to_ms(Clock::now() - began)};
  std::this_thread::sleep_for(2s);
  const auto taken = available - available_memory();
  MemoryUse total;
  for (const auto& clone : clones) {
    const auto use = read_memory_use(clone->pid(), options.memory_bytes);
    total = {total.pss_bytes + use.pss_bytes, total.own_rss_bytes + use.own_rss_bytes};
  }
  const auto each = [&](double bytes) { return bytes / count / kMiB; };
  sample.figures = {{"available_mib_each", each(taken)},
                    {"pss_mib_each", each(total.pss_bytes)},
                    {"monitor_rss_mib", each(total.own_rss_bytes)}};
  add_counters(sample, read_counters(clones.front()->pid()));
  return sample;
}

Sample stream_from_guest(System& system, const SandboxOptions& options) {
  const Command command{
      .argv = {"dd", "if=/dev/zero", "bs=64K", concat("count=", kStreamBytes / (64 * kKiB)), "status=none"}};
  return in_live_guest(system, options, [&](Instance& instance) { run(instance, command); }, kStreamBytes);
}

Sample stream_to_guest(System& system, const SandboxOptions& options) {
  const std::string data(kStreamBytes, 'x');
  const auto work = [&](Instance& instance) {
    auto process = instance.init().start(
        {.argv = {"dd", "of=/dev/null", "bs=64K", "status=none"}, .timeout = kTimeout, .has_input = true});
    process.write(data);
    process.close_input();
    require_success(process.wait());
  };
  return in_live_guest(system, options, work, kStreamBytes);
}

// As root, and past the guest's page cache.
Sample read_disk(System& system, const SandboxOptions& options) {
  const Command command{
      .argv = {"dd", "if=/dev/vda", "of=/dev/null", "iflag=direct", "bs=1M", concat("count=", kDiskBytes / kMiB)},
      .user = "root"};
  return in_live_guest(system, options, [&](Instance& instance) { run(instance, command); }, kDiskBytes);
}

}  // namespace thaw::bench
