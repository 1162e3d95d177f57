#include "thaw/verify.h"

#include <algorithm>
#include <array>

#include "base/io.h"
#include "base/json.h"
#include "sandbox/admin/folder_check.h"
#include "sandbox/store/image_store.h"
#include "sandbox/store/snapshot.h"
#include "sandbox/vm/templates.h"

namespace thaw {
namespace {

using Kind = Inspection::Kind;

constexpr std::array kKinds{"installed", "template", "paused", "saved", "image"};
constexpr std::array kVerdicts{"intact", "unchecked", "damaged"};

constexpr const char* kUseNewer = "verify it with the release that stored it";

void check_state(int file) { read_sealed(file, kAnyState); }
void check_working_set(int file) { read_sealed(file, kAnyWorkingSet); }

// None if it is not installed, which is for `examine_host` to say.
std::optional<Inspection> inspect_installed(const std::function<Asset()>& open, ChecksumCache& checksums) {
  Asset asset;
  try {
    asset = open();
  } catch (const CapacityError&) {
    throw;
  } catch (const HostError&) {
    return std::nullopt;
  }
  Inspection found{.kind = Kind::kInstalled, .name = asset.path};
  // Any other digest was made of the contents just now.
  if (!asset.digest.starts_with("sha256:")) {
    found.verdict = Inspection::Verdict::kUnchecked;
    found.problem = "the .sha256 file beside it is missing, or older than it";
    found.remedy = "unless you changed it yourself, install it again";
  } else if (checksums.matches(asset.file.get(), asset.digest) != true) {
    found.verdict = Inspection::Verdict::kDamaged;
    found.problem = "it does not match the .sha256 file beside it";
    found.remedy = "install it again (in a checkout, empty $THAW_CACHE and run scripts/setup), then run thaw gc --all";
  }
  return found;
}

// None if it has been removed.
std::optional<Inspection> inspect_image(const images::ImageStore& store, const std::string& digest,
                                        ChecksumCache& checksums) {
  Inspection found{.kind = Kind::kImage, .name = digest};
  try {
    if (checksums.matches(store.open(digest).file.get(), digest) == true) return found;
    found.problem = "it does not match its digest";
  } catch (const CapacityError&) {
    throw;
  } catch (const std::runtime_error& error) {
    if (std::ranges::count(store.digests(), digest) == 0) return std::nullopt;
    found.problem = error.what();
  }
  found.verdict = Inspection::Verdict::kDamaged;
  found.remedy = "import it again, then run thaw gc --all";
  return found;
}

// None if it is being replaced or removed.
std::optional<Inspection> inspect_template(const CacheDir& cache, const std::string& name, ChecksumCache& checksums) {
  FolderCheck folder{cache.path(name), checksums};
  if (const auto& sums = folder.sums()) {
    for (const auto& [file, sum] : *sums) folder.check(file);
  } else {
    folder.check("state", check_state);
    folder.check("working-set", check_working_set);
    folder.check("memory");
  }
  auto found = folder.inspection(Kind::kTemplate, name);
  if (found.verdict == Inspection::Verdict::kUnchecked) found.remedy = "thaw gc --all removes it";
  if (found.verdict != Inspection::Verdict::kDamaged) return found;
  try {
    const auto lock = cache.lock(name);
    if (!folder.is_current()) return std::nullopt;
    cache.discard(name);
    found.remedy = "none is needed: it has been removed, and its next use builds it anew";
  } catch (const std::system_error& error) {
    found.remedy = concat("remove its folder, which thaw could not do (", error.what(), ')');
  }
  return found;
}

void check_sandbox(FolderCheck& folder, const SnapshotStore& store, ChecksumCache& checksums) {
  std::optional<Manifest> manifest;
  folder.check("manifest", [&](int file) { manifest = read_manifest(file); });
  folder.check("state", check_state);
  folder.check("changes");
  folder.check("memory", [&](int file) {
    if (manifest) require_size(file_size(file), manifest->options.memory_bytes);
  });
  folder.check("image", [&](int file) {
    const auto matches = manifest ? checksums.matches(file, manifest->image_digest) : std::nullopt;
    if (!matches) folder.leave_unchecked("its image has no digest that this thaw can read");
    if (!manifest || matches.value_or(true)) return;
    store.distrust_image(file, manifest->image_digest);
    throw RequestError{"it does not match its digest, ", printable(manifest->image_digest)};
  });
  for (std::size_t i = 0; manifest && i < manifest->options.mounts.size(); ++i) {
    folder.check(mount_part_name(i), [&](int file) {
      if (checksums.matches(file, manifest->options.mounts[i].digest) != true)
        throw RequestError{"it does not match its digest"};
    });
  }
  if (folder.has("working-set")) folder.check("working-set", check_working_set);
}

std::string remedy_for_damage(const FolderCheck& folder, const std::string& link, const std::string& name) {
  const auto& files = folder.damaged_files();
  const auto can_go = [](const std::string& file) { return file == kSumsFile || file == "working-set"; };
  if (!files.empty() && std::ranges::all_of(files, can_go)) {
    return concat("delete what is damaged from ", quote(link), ", since the sandbox resumes without it");
  }
  return concat("put back what is damaged in ", quote(link), " from a backup, or give it up with thaw rm ", name);
}

// None if it has been removed.
std::optional<Inspection> inspect_sandbox(const SnapshotStore& store, SnapshotKind kind, const std::string& name,
                                          ChecksumCache& checksums) {
  const auto link = store.link_of(kind, name);
  while (store.has(kind, name)) {
    FolderCheck folder{link, checksums};
    check_sandbox(folder, store, checksums);
    if (!folder.is_current()) continue;
    auto found = folder.inspection(kind == SnapshotKind::kSaved ? Kind::kSaved : Kind::kPaused, name);
    if (found.verdict == Inspection::Verdict::kDamaged) {
      // A sandbox that has been resumed still has its last pause on disk.
      found.remedy = concat(kind == SnapshotKind::kPaused ? "if it is running, pause it anew; else " : "",
                            remedy_for_damage(folder, link, name));
    } else if (found.verdict == Inspection::Verdict::kUnchecked) {
      found.remedy = folder.has(kSumsFile) ? kUseNewer : "its next save or pause adds checksums";
    }
    return found;
  }
  return std::nullopt;
}

// Locks and drafts lie beside the templates.
bool is_template(const std::string& name) {
  return name.find("cpu-") != std::string::npos && name.find('.') == std::string::npos;
}

}  // namespace

std::string Inspection::text() const {
  constexpr std::size_t kColumn = 11;
  const auto padded = [](std::string word) { return word.append(kColumn - word.size(), ' '); };
  return printable(concat(padded(kVerdicts.at(static_cast<std::size_t>(verdict))),
                          padded(kKinds.at(static_cast<std::size_t>(kind))), name,
                          problem.empty() ? "" : concat(": ", problem, ". Remedy: ", remedy)));
}

std::string Inspection::json() const {
  Json object{{"kind", kKinds.at(static_cast<std::size_t>(kind))},
              {"name", name},
              {"verdict", kVerdicts.at(static_cast<std::size_t>(verdict))}};
  if (!problem.empty()) object.update({{"problem", problem}, {"remedy", remedy}});
  return dump(object);
}

std::vector<Inspection> verify(const Locations& locations, const std::function<void(const Inspection&)>& on_each) {
  const Installation installation{locations};
  const auto templates = template_cache(installation);
  const SnapshotStore store{locations};
  ChecksumCache checksums;
  std::vector<Inspection> all;
  const auto add = [&](std::optional<Inspection> found) {
    if (found && on_each) on_each(*found);
    if (found) all.push_back(std::move(*found));
  };
  add(inspect_installed([&] { return installation.kernel(); }, checksums));
  add(inspect_installed([&] { return installation.initrd(); }, checksums));
  add(inspect_installed([&] { return installation.image("default"); }, checksums));
  const images::ImageStore imported{installation};
  for (const auto& digest : imported.digests()) add(inspect_image(imported, digest, checksums));
  for (const auto& name : list_folder(templates.path())) {
    if (is_template(name)) add(inspect_template(templates, name, checksums));
  }
  for (const auto kind : {SnapshotKind::kPaused, SnapshotKind::kSaved}) {
    for (const auto& name : store.names(kind)) add(inspect_sandbox(store, kind, name, checksums));
  }
  return all;
}

}  // namespace thaw
