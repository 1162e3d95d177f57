#include "sandbox/vm/templates.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include <filesystem>

#include "base/io.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "sandbox/images/warm_up.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"
#include "sandbox/store/sums.h"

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

namespace {

namespace fs = std::filesystem;

constexpr const char* kDraftSuffix = ".draft-";

std::unique_ptr<Vm> try_clone(const VmSpec& spec, const std::string& path, Workload workload,
                              Clock::time_point requested) {
  auto files = open_template(spec, path, workload);
  try {
    return files ? std::make_unique<Vm>(spec, std::move(*files), Vm::Origin::kTemplate, requested) : nullptr;
  } catch (const BadInput&) {
    return nullptr;
  }
}

// Those of builders that were killed, which may be what has filled the disk.
void remove_drafts(const fs::path& folder) {
  const auto prefix = folder.filename().string() + kDraftSuffix;
  for (const auto& name : list_folder(folder.parent_path())) {
    if (name.starts_with(prefix)) remove_tree(folder.parent_path() / name);
  }
}

// Makes a draft of it, in one step that needs no room on the disk.
void move_aside(const std::string& folder) {
  const auto aside = concat(folder, kDraftSuffix, "old");
  if (::rename(folder.c_str(), aside.c_str()) < 0 && errno != ENOENT) throw_errno("cannot remove ", quote(folder));
}

SnapshotFiles build(const VmSpec& spec, const std::string& path, Workload workload) {
  replace_template(path, [&](const std::string& draft) { build_template(spec, draft); });
  auto files = open_template(spec, path, workload);
  if (!files) throw BadInput{quote(path), " vanished after it was built"};
  return std::move(*files);
}

}  // namespace

// The host kernel's release stands for what its KVM offers. Whatever else differs, such as the TSC's rate, the
// monitor finds at restore, where asking costs nothing extra.
std::string template_generation(const Asset& kernel, const Asset& initrd, const Asset& image, const HostCpu& cpu) {
  utsname host{};
  check(::uname(&host), "uname");
  const auto facts = encode(kTemplateRecipe, std::string{kKernelArguments}, kernel.digest, initrd.digest, image.digest,
                            cpu.description(), std::string{host.release});
  const auto hash = XXH3_128bits(facts.data(), facts.size());
  return concat(hex(hash.high64), hex(hash.low64), '-');
}

std::string template_folder(const VmSpec& spec) {
  return concat(spec.installation.home(), "/templates/",
                template_generation(spec.kernel, spec.initrd, spec.image, spec.cpu), spec.cpus, "cpu-",
                format_size(spec.memory_bytes),
                spec.has_template_for_its_disk() ? concat('-', format_size(spec.disk_bytes)) : "");
}

void discard_template(const std::string& folder) {
  remove_drafts(folder);
  move_aside(folder);
  remove_drafts(folder);
}

// The old one goes last: where it was refused for the host's sake, a build fails too, and it may serve again.
void replace_template(const std::string& folder, const std::function<void(const std::string&)>& fill) {
  remove_drafts(folder);
  TempFolder draft{folder + kDraftSuffix};
  fill(draft.path());
  with_context("cannot store a template", [&] {
    Sums sums;
    for (const auto& name : list_folder(draft.path())) {
      const auto path = concat(draft.path(), '/', name);
      const auto file = open_file(path, O_RDONLY);
      sums[name] = sum_of(file.get());
      finish_file(file.get(), path);
    }
    write_sums(draft.path(), sums);
    flush_folder(draft.path());
    move_aside(folder);
    check(::rename(draft.path().c_str(), folder.c_str()), "cannot write ", quote(folder));
    draft.keep();
    flush_folder(fs::path{folder}.parent_path());
  });
  remove_drafts(folder);
}

std::unique_ptr<Vm> clone_template(const VmSpec& spec, Workload workload, Clock::time_point requested,
                                   const std::function<void(std::string_view)>& progress) {
  require_private(spec.installation.home(), "templates");
  const auto path = template_folder(spec);
  if (auto guest = try_clone(spec, path, workload, requested)) return guest;

  spec.installation.make_state_folder("templates");
  auto lock = lock_file(path + ".lock", Lock::kExclusive);
  if (auto guest = try_clone(spec, path, workload, Clock::now())) return guest;
  if (progress) {
    progress(concat("building a template for ", spec.cpus, " CPU and ", format_size(spec.memory_bytes),
                    spec.image_settings.warm_up.command.empty() ? "" : ", and waiting for its warm-up command"));
  }
  auto files = build(spec, path, workload);
  lock.reset();
  return std::make_unique<Vm>(spec, std::move(files), Vm::Origin::kTemplate, Clock::now());
}

}  // namespace thaw
