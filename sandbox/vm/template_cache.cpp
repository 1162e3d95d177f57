#include "sandbox/vm/template_cache.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include <filesystem>

#include "base/io.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"
#include "sandbox/store/sums.h"
#include "sandbox/vm/template_builder.h"

namespace thaw {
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
