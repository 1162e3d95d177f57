#include "sandbox/template_cache.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include <filesystem>

#include "base/io.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "sandbox/template_builder.h"

namespace thaw {
namespace {

std::unique_ptr<Guest> try_clone(const GuestSpec& spec, const std::string& path, Workload workload,
                                 Clock::time_point requested) {
  auto files = open_template(spec, path, workload);
  try {
    return files ? std::make_unique<Guest>(spec, std::move(*files), Guest::Origin::kTemplate, requested) : nullptr;
  } catch (const BadInput&) {
    return nullptr;
  }
}

// The folder appears whole or not at all. Clones of one that it replaces keep their open files.
SnapshotFiles build(const GuestSpec& spec, const std::string& path, Workload workload) {
  const TempFolder draft{path + ".draft-"};
  build_template(spec, draft.path());
  std::filesystem::remove_all(path);
  std::filesystem::rename(draft.path(), path);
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

std::string template_folder(const GuestSpec& spec) {
  return concat(spec.installation.home(), "/templates/",
                template_generation(spec.kernel, spec.initrd, spec.image, spec.cpu), spec.cpus, "cpu-",
                format_size(spec.memory_bytes),
                spec.has_scratch_disk() ? concat('-', format_size(spec.disk_bytes)) : "");
}

std::unique_ptr<Guest> clone_template(const GuestSpec& spec, Workload workload, Clock::time_point requested,
                                      const std::function<void(std::string_view)>& progress) {
  const auto path = template_folder(spec);
  if (auto guest = try_clone(spec, path, workload, requested)) return guest;

  spec.installation.make_state_folder("templates");
  auto lock = lock_file(path + ".lock", Lock::kExclusive);
  if (auto guest = try_clone(spec, path, workload, Clock::now())) return guest;
  if (progress) progress(concat("building a template for ", spec.cpus, " CPU and ", format_size(spec.memory_bytes)));
  auto files = build(spec, path, workload);
  lock.reset();
  return std::make_unique<Guest>(spec, std::move(files), Guest::Origin::kTemplate, Clock::now());
}

}  // namespace thaw
