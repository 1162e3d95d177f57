#include "sandbox/backend.h"

#include "base/io.h"
#include "sandbox/scratch_disk.h"
#include "sandbox/store.h"
#include "sandbox/stored_files.h"
#include "sandbox/template_cache.h"

namespace thaw {

constexpr std::array<Likeness::Part, 6> Likeness::kParts{{{"manifest", &Likeness::manifest},
                                                          {"state", &Likeness::state},
                                                          {"changes", &Likeness::changes},
                                                          {"memory", &Likeness::memory},
                                                          {"image", &Likeness::image},
                                                          {"working-set", &Likeness::working_set}}};

Likeness Backend::blank_likeness(const Manifest& manifest, const MakeFile& make) const {
  return {.manifest = write_manifest(make("manifest"), manifest),
          .state = make("state"),
          .changes = make("changes"),
          .memory = base_.memory ? duplicate(base_.memory.get()) : make("memory"),
          .image = duplicate(base_.image.get()),
          .working_set = duplicate(base_.working_set.get())};
}

Likeness capture_briefly(Backend& backend, const Manifest& manifest) {
  const auto& options = manifest.options;
  const auto make = [&](std::string_view name) {
    const bool holds_disk = name == "changes" && needs_scratch_disk(options.disk_bytes, options.memory_bytes);
    return holds_disk ? make_scratch_file(Installation{options.locations}) : memory_file();
  };
  auto likeness = backend.blank_likeness(manifest, make);
  backend.capture(likeness);
  return likeness;
}

OwnBackend::OwnBackend(const SandboxOptions& options) {
  const auto requested = Clock::now();
  check_defaults(options.defaults);
  if (!options.from.empty()) {
    if (options.cold) throw BadInput{"a saved sandbox cannot boot; leave out --cold or --from"};
    const auto saved = Store{options.locations}.open(Shelf::kSaved, options.from);
    failing_as(cannot_resume(options.from), [&] { go_on_from(options, saved, requested); });
    return;
  }
  GuestSpec spec{options};
  manifest_ = {.options = options, .image_digest = spec.image.digest, .created = unix_time()};
  guest_ = options.cold ? std::make_unique<Guest>(spec, requested)
                        : clone_template(spec, options.workload, requested, options.progress);
  keep_base(spec);
}

OwnBackend::OwnBackend(const SandboxOptions& options, const Likeness& likeness) {
  go_on_from(options, likeness, Clock::now());
}

void OwnBackend::go_on_from(const SandboxOptions& options, const Likeness& likeness, Clock::time_point requested) {
  manifest_ = read_manifest(likeness.manifest.get());
  auto& own = manifest_.options;
  own.defaults = lay_over(options.defaults, own.defaults);
  own.locations = options.locations;
  own.tuning = options.tuning;
  own.from = options.from;
  own.require_jail = own.require_jail || options.require_jail;
  GuestSpec spec{own, Asset{.file = duplicate(likeness.image.get()), .digest = manifest_.image_digest}};
  SnapshotFiles snapshot{duplicate(likeness.state.get()), duplicate(likeness.memory.get()),
                         duplicate(likeness.changes.get()), duplicate(likeness.working_set.get())};
  guest_ = std::make_unique<Guest>(spec, std::move(snapshot), Guest::Origin::kSaved, requested);
  keep_base(spec);
}

void OwnBackend::keep_base(GuestSpec& spec) {
  manifest_.options.memory_bytes = spec.memory_bytes;
  manifest_.options.locations = spec.installation.locations();
  auto snapshot = guest_->take_base();
  base_ = {.memory = std::move(snapshot.memory),
           .image = std::move(spec.image.file),
           .working_set = std::move(snapshot.working_set)};
}

void OwnBackend::capture(const Likeness& blank, const std::function<void()>& then) {
  guest_->snapshot(blank.state.get(), blank.changes.get(), memory_to_write(blank), then);
}

}  // namespace thaw
