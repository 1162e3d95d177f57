#include <fcntl.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "apps/command_line.h"
#include "base/environment.h"
#include "base/io.h"
#include "base/units.h"
#include "bench/peer.h"
#include "bench/probes.h"
#include "bench/scenarios.h"

namespace thaw::bench {
namespace {

using cli::CommandLine;
using cli::takes;
using Systems = std::vector<std::unique_ptr<System>>;

// What a teardown leaves for the kernel to do must not count against the next system.
constexpr std::chrono::milliseconds kRest{100};

cli::po::options_description describe_options() {
  cli::po::options_description options{"Options", 100};
  auto add = options.add_options();
  add("scenario", takes("NAME"), "run only this one; may be repeated");
  add("firecracker", takes("PATH"), "compare with this Firecracker, 1.16 or later");
  add("jailer", takes("PATH"), "compare with that Firecracker under this jailer too; needs root");
  add("qemu", takes("PATH"), "compare with this qemu-system-x86_64");
  add("command", takes("TEXT"), "time this shell command instead of /bin/true");
  add("runs", takes("N"), "samples of each; by default from 1 to 100, by their cost");
  add("memory", takes("SIZE"), "default: 512M");
  add("cpus", takes("N"), "default: 1");
  add("prefetch", takes("MODE"), "thaw's memory: lazy, prefetched (the default) or eager");
  add("without", takes("NAME"), "switch off a technique that thaw-vmm --help lists");
  add("json", "print JSON instead of a table");
  add("svg", takes("FILE"), "also write a plot there");
  add("help,h", "print this");
  return options;
}

std::string usage() {
  std::string text = "usage: thaw-bench [OPTION...]\n\nTimes thaw, and its peers on the same guest.\n\nScenarios:\n";
  for (const auto& scenario : all_scenarios({}, {})) {
    text += concat("  ", scenario.name, std::string(22 - scenario.name.size(), ' '), scenario.summary, '\n');
  }
  return text;
}

SandboxOptions sandbox_options(const CommandLine& line) {
  SandboxOptions options{.tuning = {.without = line.values("without")}};
  if (const auto text = line.value("memory")) options.memory_bytes = parse_size("--memory", *text);
  if (const auto text = line.value("cpus")) options.cpus = parse_count("--cpus", *text);
  const auto mode = line.value("prefetch").value_or("prefetched");
  if (mode != "prefetched" && mode != "lazy" && mode != "eager") {
    throw BadInput{"--prefetch: ", quote(mode), " is unknown; give lazy, prefetched or eager"};
  }
  if (mode != "prefetched") options.tuning.memory = mode == "lazy" ? Tuning::Memory::kLazy : Tuning::Memory::kEager;
  return options;
}

std::vector<Scenario> chosen_scenarios(const CommandLine& line, const SandboxOptions& options) {
  const auto script = line.value("command");
  auto scenarios =
      all_scenarios(options, script ? Command{.argv = {"sh", "-c", *script}} : Command{.argv = {"/bin/true"}});
  const auto names = line.values("scenario");
  for (const auto& name : names) {
    if (std::ranges::count(scenarios, name, &Scenario::name) == 0) {
      throw BadInput{"--scenario: ", quote(name), " is unknown; see thaw-bench --help"};
    }
  }
  std::erase_if(scenarios,
                [&](const auto& scenario) { return !names.empty() && std::ranges::count(names, scenario.name) == 0; });
  if (const auto text = line.value("runs")) {
    for (auto& scenario : scenarios) scenario.runs = parse_count("--runs", *text);
  }
  return scenarios;
}

Systems chosen_systems(const CommandLine& line, const SandboxOptions& options) {
  Systems systems;
  systems.push_back(make_thaw());
  if (const auto path = line.value("firecracker")) systems.push_back(make_firecracker(*path, "", options));
  if (const auto path = line.value("jailer")) {
    systems.push_back(make_firecracker(line.value("firecracker").value_or(""), *path, options));
  }
  if (const auto path = line.value("qemu")) systems.push_back(make_qemu(*path, options));
  return systems;
}

std::string huge_page_mode() {
  constexpr const char* kSetting = "/sys/kernel/mm/transparent_hugepage/enabled";
  const auto modes = ::access(kSetting, R_OK) == 0 ? read_file(kSetting, kPageSize) : "[never]";
  const auto start = modes.find('[') + 1;
  return modes.substr(start, modes.find(']') - start);
}

Report describe_run(const CommandLine& line, const SandboxOptions& options, const Systems& systems) {
  utsname host{};
  check(::uname(&host), "uname");
  Report report{.clock = find_variable("THAW_EMULATED_CLOCK").value_or("hardware"),
                .host = {{"cpu", field_of("/proc/cpuinfo", "model name")},
                         {"cores", concat(std::thread::hardware_concurrency())},
                         {"kernel", host.release},
                         {"huge_pages", huge_page_mode()},
                         {"snapshots", is_in_memory(options.locations.home) ? "on tmpfs" : "on disk"},
                         {"guest", concat(options.cpus, " vCPU, ", format_size(options.memory_bytes))},
                         {"command", line.value("command").value_or("/bin/true")}}};
  for (const auto& system : systems) report.versions.emplace_back(system->name(), system->version());
  Sandbox sandbox{options};
  for (const auto& [layer, reason] : sandbox.jail_gaps()) {
    report.notes.push_back(concat("thaw's jail lacks its layer `", layer, "` here: ", reason));
  }
  auto release = sandbox.run({.argv = {"uname", "-r"}}).out.data;
  report.versions.emplace_back("guest_kernel", release.substr(0, release.find('\n')));
  if (::access("/sys/kernel/debug/kvm", R_OK) < 0)
    report.notes.emplace_back("VM exits are counted only where KVM's debugfs is readable: run as root");
  if (systems.size() > 1 && huge_page_mode() == "madvise") {
    report.notes.emplace_back(
        "Firecracker boots on small pages here: set transparent huge pages to `always` for a fair boot-exec");
  }
  return report;
}

// The systems take turns, so that a change in the host's load touches all alike.
void run_variant(const Scenario& scenario, const Variant& variant, std::span<const std::unique_ptr<System>> systems,
                 Report& report) {
  cli::say(concat(scenario.name, variant.name.empty() ? "" : ": ", variant.name));
  std::vector<std::vector<Sample>> samples(systems.size());
  for (const auto& system : systems) {
    system->prepare(variant.options);
    require_success(
        system->restore(variant.options)->init().start({.argv = {"true"}}).wait());  // Fills the host's caches.
  }
  for (unsigned run = 0; run < scenario.runs; ++run) {
    for (std::size_t i = 0; i < systems.size(); ++i) {
      std::this_thread::sleep_for(kRest);
      samples[i].push_back(variant.measure(*systems[i], variant.options));
    }
  }
  for (std::size_t i = 0; i < systems.size(); ++i) {
    report.rows.push_back(summarise({systems[i]->name(), scenario.name, variant.name}, samples[i]));
  }
}

int bench(cli::Words words) {
  const auto described = describe_options();
  const CommandLine line{"thaw-bench", described, words};
  if (line.has("help")) {
    cli::print_help(usage(), described);
    return 0;
  }
  if (!line.operands().empty()) throw BadInput{quote(line.operands().front()), " is no option; see thaw-bench --help"};
  if (line.has("jailer") && !line.has("firecracker")) throw BadInput{"--jailer: give --firecracker too"};
  auto options = sandbox_options(line);
  auto scenarios = chosen_scenarios(line, options);
  const auto plot = line.value("svg");
  if (plot) open_file(*plot, O_WRONLY | O_CREAT, 0666);
  const GuestSpec usable{options};

  // Everybody's snapshots are made afresh, on the storage that holds the user's templates.
  const WorkFolder work{usable.installation.make_state_folder("templates")};
  options.locations.home = work.path();
  const auto systems = chosen_systems(line, options);

  auto report = describe_run(line, options, systems);
  std::string failure;
  for (auto& scenario : scenarios) {
    if (scenario.needs == Scenario::Needs::kDisk && is_in_memory(work.path())) {
      report.notes.push_back(scenario.name + " was left out: the snapshots are kept in memory here");
      continue;
    }
    if (scenario.needs == Scenario::Needs::kEveryTechnique && (line.has("prefetch") || line.has("without"))) {
      report.notes.push_back(scenario.name + " was left out: it always uses every technique");
      continue;
    }
    const auto taking_part = std::span{systems}.first(scenario.has_peers ? systems.size() : 1);
    for (auto& variant : scenario.variants) {
      variant.options.locations = options.locations;
      try {
        run_variant(scenario, variant, taking_part, report);
      } catch (const std::runtime_error& error) {  // The other results are worth keeping.
        failure =
            report.notes.emplace_back(concat(scenario.name, ' ', variant.name, " failed: ", printable(error.what())));
      }
    }
  }
  write_all(STDOUT_FILENO, line.has("json") ? as_json(report) : as_table(report));
  if (plot) write_file(*plot, as_svg(report), 0666);
  if (!failure.empty()) throw std::runtime_error{failure};
  return 0;
}

}  // namespace
}  // namespace thaw::bench

int main(int argc, char** argv) {
  try {
    thaw::fill_standard_streams();
    thaw::grow_descriptor_table(1000);
    std::signal(SIGPIPE, SIG_IGN);
    return thaw::bench::bench(std::vector<std::string>{argv + std::min(argc, 1), argv + argc});
  } catch (const std::exception& error) {
    thaw::cli::say(error.what());
    return thaw::cli::kFailed;
  }
}
