#include "sandbox/vm/template_builder.h"

#include "base/io.h"
#include "base/units.h"
#include "sandbox/images/warm_up.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/store/stored_files.h"

namespace thaw {
namespace {

constexpr std::chrono::minutes kWarmUpTimeout{10};
constexpr std::uint64_t kRoomForData = 384 * kMiB;

struct Probe {
  Workload workload;
  const char* file;
  const char* python;
};

constexpr std::array kProbes{
    Probe{Workload::kCommand, "working-set", nullptr},
    Probe{Workload::kPython, "working-set-python", "for word in 'a b'.split():\n    print(f'{word}', len(word) / 2)\n"},
    Probe{Workload::kPythonData, "working-set-data",
          "import numpy as np, pandas as pd\n"
          "table = pd.DataFrame({'x': np.arange(10), 'y': [0.5] * 10})\n"
          "print(table['x'].sum(), table.y.mean())\n"},
};

// A program that fails, or that the image lacks, is merely not warm.
void run_step(InitClient& init, Command command) {
  command.timeout = kWarmUpTimeout;
  const auto outcome = init.start(std::move(command)).wait();
  if (!outcome.failure.empty()) throw std::runtime_error{"cannot build a template: " + outcome.failure};
}

Workload within_reach(Workload workload, std::uint64_t memory_bytes) {
  return workload == Workload::kPythonData && memory_bytes < kRoomForData ? Workload::kPython : workload;
}

}  // namespace

// What these read is in the guest's page cache, and so shared by all clones.
void warm_up(InitClient& init, std::uint64_t memory_bytes, const std::optional<ImageSettings>& imported) {
  const bool is_roomy = memory_bytes >= kRoomForData;
  // Read before any process has run, these lie side by side in the guest's memory, with no page between them that a
  // clone will write. A large one comes first, to fill the gaps that the boot has left, and another last.
  init.preload({is_roomy ? "/usr/lib/x86_64-linux-gnu/libnode.so.108" : "", "/usr/bin/python3", exec::kInitsCode,
                "/lib64/ld-linux-x86-64.so.2", "/etc/ld.so.cache", "/lib/x86_64-linux-gnu/libc.so.6", "/bin/true",
                "/bin/sh", "/bin/bash", "/lib/x86_64-linux-gnu/libtinfo.so.6", "/lib/x86_64-linux-gnu/libm.so.6",
                "/usr/lib/x86_64-linux-gnu/libcrypto.so.3"});

  // What ends comes before what stays, which fills the gaps that it leaves.
  run_step(init, {.argv = {"python3", "-m", "compileall", "-q", "/run/thaw/python/_thaw"}, .user = "root"});
  if (is_roomy) run_step(init, {.code = Code{"0", Language::kJavaScript}});
  // An imported image may have nothing to remove it with.
  if (!imported) init.files().write({.path = "/tmp/warm-up", .mode = 0644}, "\n");
  run_step(init, {.argv = {"bash", "-c", "rm /tmp/warm-up"}, .list_artifacts = true});
  run_step(init, {.argv = {"sh", "-c", "/bin/true"}});
  if (imported) images::start_warm_up(init, *imported);
  if (is_roomy) init.warm_up(Workload::kPythonData, kWarmUpTimeout);
  init.warm_up(Workload::kPython, kWarmUpTimeout);
  run_step(init, {.argv = {"true"}});
  init.sync();
  std::this_thread::sleep_for(kSettleTime);
}

void build_template(const VmSpec& spec, const std::string& folder) {
  std::vector<UniqueFd> files;
  const auto create = [&](const char* name) { return files.emplace_back(begin_file(concat(folder, '/', name))).get(); };
  const auto failure = concat("cannot write ", quote(folder));
  const int state = create("state"), changes = create("changes"), memory = create("memory");
  {
    Vm original{spec, Clock::now(), Vm::Purpose::kTemplate};
    warm_up(original.init(), spec.memory_bytes, images::read_settings(spec.image.file.get()));
    with_context(failure, [&] { original.monitor().snapshot(state, changes, memory); });
  }
  for (const auto& [workload, file, python] : kProbes) {
    if (within_reach(workload, spec.memory_bytes) != workload) continue;
    Vm probe{spec, {duplicate(state), duplicate(memory), duplicate(changes)}, Vm::Origin::kProbe, Clock::now()};
    run_step(probe.init(), python == nullptr ? Command{.argv = {"/bin/true"}} : Command{.code = Code{python}});
    const int list = create(file);
    with_context(failure, [&] { probe.monitor().record_working_set(list); });
  }
}

std::optional<SnapshotFiles> open_template(const VmSpec& spec, const std::string& folder, Workload workload) {
  const auto at = hold_folder(folder);
  bool is_whole = true;
  const auto open = [&](const char* name) {
    auto file = at ? open_within(at.get(), name) : UniqueFd{};
    if (!file && errno != ENOENT && errno != ENOTDIR) throw_errno("cannot open the template ", quote(folder));
    is_whole = is_whole && file;
    return file;
  };
  const auto* probe = std::ranges::find(kProbes, within_reach(workload, spec.memory_bytes), &Probe::workload);
  SnapshotFiles files{.state = open("state"),
                      .memory = open("memory"),
                      .changes = spec.has_scratch_disk() ? open("changes") : UniqueFd{},
                      .working_set = open(probe->file)};
  return is_whole ? std::optional{std::move(files)} : std::nullopt;
}

}  // namespace thaw
