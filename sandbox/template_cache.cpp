#include "sandbox/template_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include <cstdio>
#include <filesystem>

#include "base/io.h"
#include "base/units.h"
#include "sandbox/template_builder.h"

namespace thaw {
namespace {

// The host kernel's release stands for what its KVM offers. Whatever else differs, such as the TSC's rate, the
// monitor finds at restore, where asking costs nothing extra.
std::string key_of(const GuestSpec& spec) {
  utsname host{};
  check(::uname(&host), "uname");
  const auto facts =
      encode(kTemplateRecipe, std::string{kKernelArguments}, spec.kernel.digest(), spec.initrd.digest(),
             spec.image.digest(), spec.cpus, spec.memory_bytes, spec.cpu.description(), std::string{host.release});
  const auto hash = XXH3_128bits(facts.data(), facts.size());
  return concat(spec.cpus, "cpu-", format_size(spec.memory_bytes), '-', hex(hash.high64), hex(hash.low64));
}

// Through one descriptor of the folder, so that a rebuild meanwhile cannot mix two templates' files.
std::optional<SnapshotFiles> open_files(const std::string& path, int flags) {
  const UniqueFd folder{::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)};
  const auto open = [&](const char* name) {
    UniqueFd file{folder ? ::openat(folder.get(), name, flags | O_CLOEXEC, 0400) : -1};
    if (!file && errno != ENOENT && errno != ENOTDIR) throw_errno("cannot open the template ", quote(path));
    return file;
  };
  SnapshotFiles files{.state = open("state"), .memory = open("memory"), .working_set = open("working-set")};
  if (!files.state || !files.memory || !files.working_set) return std::nullopt;
  return files;
}

std::unique_ptr<Guest> try_clone(const GuestSpec& spec, const std::string& path, Clock::time_point requested) {
  const auto files = open_files(path, O_RDONLY);
  try {
    return files ? std::make_unique<Guest>(spec, *files, requested) : nullptr;
  } catch (const BadInput&) {
    return nullptr;
  }
}

// The folder appears whole or not at all. Clones of one that it replaces keep their open files.
SnapshotFiles build(const GuestSpec& spec, const std::string& path) {
  const auto draft = path + ".draft";
  std::filesystem::remove_all(draft);
  std::filesystem::create_directory(draft);
  try {
    const auto files = open_files(draft, O_RDWR | O_CREAT | O_EXCL);
    if (!files) throw BadInput{quote(draft), " vanished while the template was being built"};
    build_template(spec, *files);
    for (const auto* file : {&files->state, &files->memory, &files->working_set}) {
      check(::fsync(file->get()), "cannot store the template ", quote(path));
    }
    std::filesystem::remove_all(path);
    std::filesystem::rename(draft, path);
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove_all(draft, ignored);
    throw;
  }
  auto files = open_files(path, O_RDONLY);
  if (!files) throw BadInput{quote(path), " vanished after it was built"};
  return std::move(*files);
}

}  // namespace

std::string template_folder(const GuestSpec& spec) {
  return concat(spec.installation.home(), "/templates/", key_of(spec));
}

std::unique_ptr<Guest> clone_template(const GuestSpec& spec, Clock::time_point requested,
                                      const std::function<void(std::string_view)>& progress) {
  const auto path = template_folder(spec);
  if (auto guest = try_clone(spec, path, requested)) return guest;

  spec.installation.make_state_folder("templates");
  auto lock = open_file(path + ".lock", O_RDWR | O_CREAT);
  check(retry_interrupted([&] { return ::flock(lock.get(), LOCK_EX); }), "locking the template ", quote(path));
  if (auto guest = try_clone(spec, path, Clock::now())) return guest;
  if (progress) progress(concat("building a template for ", spec.cpus, " CPU and ", format_size(spec.memory_bytes)));
  const auto files = build(spec, path);
  lock.reset();
  return std::make_unique<Guest>(spec, files, Clock::now());
}

}  // namespace thaw
