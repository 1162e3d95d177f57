#pragma once

#include <fcntl.h>

#include "base/units.h"
#include "sandbox/model/masker.h"
#include "sandbox/run/record_file.h"
#include "sandbox/run/result_cache.h"
#include "sandbox/store/snapshot.h"
#include "sandbox/vm/templates.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "thaw/verify.h"

namespace thaw::test {

// Stores things as the library does, with a few pages where a monitor would write a guest. Each file has a `mark`.
class StoredHome : public ::testing::Test {
 protected:
  static constexpr const char* kTemplate = "0123-1cpu-64M";
  static constexpr std::uint64_t kMemoryBytes = 64 * kMiB;

  Locations locations() const { return {.prefix = root_ / "prefix", .home = home_}; }
  std::string at(std::string_view name) const { return concat(home_, '/', name); }
  std::string in_template(std::string_view name) const { return concat(template_, '/', name); }

  void build_template(const std::string& mark) const {
    const auto cache = template_cache(Installation{locations()});
    const auto lock = cache.lock(kTemplate);
    replace_template(cache, kTemplate, [&](const Draft& draft) {
      const auto create = [&](const char* name) { return draft.create(name); };
      write_sealed(create("state").get(), kAnyState, mark);
      write_sealed(create("working-set").get(), kAnyWorkingSet, mark);
      const auto memory = create("memory");
      write_all(memory.get(), mark);
      check(::ftruncate(memory.get(), kMemoryBytes), "ftruncate");
    });
  }

  // Of the template. Its image cannot be linked to.
  void save(const std::string& name, const std::string& mark, SnapshotKind kind = SnapshotKind::kSaved) const {
    const SnapshotStore store{locations()};
    SnapshotStore::Writer draft{store, kind, name};
    const Manifest manifest{.options = {.image = mark, .memory_bytes = kMemoryBytes},
                            .image_digest = digest_of("image")};
    const Snapshot snapshot{.manifest = manifest,
                            .state = draft.make("state"),
                            .changes = draft.make("changes"),
                            .memory = open_file(in_template("memory"), O_RDONLY),
                            .image = memory_file("image"),
                            .working_set = open_file(in_template("working-set"), O_RDONLY)};
    write_sealed(snapshot.state.get(), kAnyState, mark);
    write_all(snapshot.changes.get(), mark + std::string(2 * kPageSize - mark.size(), '.'));
    draft.commit(snapshot);
  }

  void record(const std::string& mark) const {
    Record record{.recipe = {.command = {.argv = {"true"}}}, .result = result_with(mark)};
    record.result.record = Provenance{};
    write_record(at("record"), record);
  }

  ResultCache cache() const { return {locations(), std::chrono::hours{1}}; }
  static Result result_with(const std::string& mark) { return {{.status = Status::kExited, .exit_code = 0}, {mark}}; }

  // In place, as a failing disk would, so that every link to the file shows it.
  static void overwrite(const std::string& path, std::uint64_t offset, std::string_view bytes) {
    write_at(open_to_damage(path).get(), std::as_bytes(std::span{bytes}), offset);
  }

  static UniqueFd open_to_damage(const std::string& path) {
    std::filesystem::permissions(path, std::filesystem::perms::owner_write, std::filesystem::perm_options::add);
    return open_file(path, O_WRONLY);
  }

  // The lines of `thaw verify` for all that is not intact.
  std::string complaints() const {
    std::string lines;
    for (const auto& found : verify(locations())) {
      if (found.verdict != Inspection::Verdict::kIntact) lines += found.text() + '\n';
    }
    return lines;
  }

  TempFolder root_;
  std::string home_ = root_ / "home", template_ = at("templates/") + kTemplate;
};

}  // namespace thaw::test
