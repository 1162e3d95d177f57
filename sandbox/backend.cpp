#include "sandbox/backend.h"

#include "base/io.h"
#include "base/timeline.h"
#include "guest/protocol/tunnel.h"
#include "sandbox/images/warm_up.h"
#include "sandbox/mounts/mounts.h"
#include "sandbox/scratch_disk.h"
#include "sandbox/store.h"
#include "sandbox/stored_files.h"
#include "sandbox/template_cache.h"

namespace thaw {
namespace {

std::vector<UniqueFd> duplicates_of(const std::vector<UniqueFd>& files) {
  std::vector<UniqueFd> copies;
  copies.reserve(files.size());
  for (const auto& file : files) copies.push_back(duplicate(file.get()));
  return copies;
}

}  // namespace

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
          .working_set = duplicate(base_.working_set.get()),
          .mounts = duplicates_of(base_.mounts)};
}

Likeness capture_briefly(Backend& backend, const Manifest& manifest) {
  const auto& options = manifest.options;
  const auto make = [&](std::string_view name) {
    const bool holds_disk = name == "changes" && needs_scratch_disk(options.disk_bytes, options.memory_bytes);
    return holds_disk ? nameless_file(Installation{options.locations}.scratch_folder()) : memory_file();
  };
  auto likeness = backend.blank_likeness(manifest, make);
  backend.capture(likeness);
  return likeness;
}

OwnBackend::OwnBackend(const SandboxOptions& options) {
  const auto requested = Clock::now();
  check_defaults(options.defaults);
  check_mounts(options.mounts, Place{options.defaults});
  if (options.network) check_network(*options.network);
  if (!options.from.empty()) {
    if (options.cold) throw BadInput{"a saved sandbox cannot boot; leave out --cold or --from"};
    const auto saved = Store{options.locations}.open(Shelf::kSaved, options.from);
    failing_as(cannot_resume(options.from), [&] { go_on_from(options, saved, requested); });
    return;
  }
  GuestSpec spec{options};
  prepare(spec, options);
  if (options.cold) {
    guest_ = std::make_unique<Guest>(spec, requested);
    images::start_warm_up(init(), spec.image_settings);
  } else {
    guest_ = clone_template(spec, options.workload, requested, options.progress);
  }
  furnish(spec, 0);
}

OwnBackend::OwnBackend(const SandboxOptions& options, const Likeness& likeness) {
  go_on_from(options, likeness, Clock::now());
}

OwnBackend::OwnBackend(const SandboxOptions& options, Asset image) {
  GuestSpec spec{options, std::move(image)};
  prepare(spec, options);
  guest_ = std::make_unique<Guest>(spec, Clock::now());
  furnish(spec, 0);
}

// The gateway's thread may be waiting for the monitor.
OwnBackend::~OwnBackend() { guest_->monitor().kill(); }

void OwnBackend::prepare(GuestSpec& spec, const SandboxOptions& options) {
  manifest_ = {.options = options, .image_digest = spec.image.digest, .created = unix_time()};
  pack_mounts(spec, manifest_.options);
}

void OwnBackend::go_on_from(const SandboxOptions& options, const Likeness& likeness, Clock::time_point requested) {
  manifest_ = read_manifest(likeness.manifest.get());
  auto& own = manifest_.options;
  const auto mounted = own.mounts.size();
  if (likeness.mounts.size() != mounted) throw BadInput{"a file of its mounts is missing; see thaw verify"};
  own.defaults = replace_defaults(options.defaults, own.defaults);
  own.locations = options.locations;
  own.tuning = options.tuning;
  own.from = options.from;
  own.progress = options.progress;
  own.require_jail = own.require_jail || options.require_jail;
  own.mounts.insert(own.mounts.end(), options.mounts.begin(), options.mounts.end());
  own.upstream = options.upstream;
  network_ = own.network.value_or(Network{});  // As far as the guest knows.
  if (options.network) own.network = options.network;
  GuestSpec spec{own, Asset{.file = duplicate(likeness.image.get()), .digest = manifest_.image_digest}};
  spec.mounts = duplicates_of(likeness.mounts);
  pack_mounts(spec, own);
  SnapshotFiles snapshot{duplicate(likeness.state.get()), duplicate(likeness.memory.get()),
                         duplicate(likeness.changes.get()), duplicate(likeness.working_set.get())};
  guest_ = std::make_unique<Guest>(spec, std::move(snapshot), Guest::Origin::kSaved, requested);
  furnish(spec, mounted);
}

// `mounted` is how many of its mounts the guest has already.
void OwnBackend::furnish(GuestSpec& spec, std::size_t mounted) {
  auto& options = manifest_.options;
  options.memory_bytes = spec.memory_bytes;
  options.locations = spec.installation.locations();
  for (auto slot = mounted; slot < spec.mounts.size(); ++slot) {
    mount_in_guest(init(), options, slot, file_size(spec.mounts[slot].get()));
  }
  if (options.network) {
    set_network(*options.network);
    options.network = network_;
  }
  auto snapshot = guest_->take_base();
  base_ = {.memory = std::move(snapshot.memory),
           .image = std::move(spec.image.file),
           .working_set = std::move(snapshot.working_set),
           .mounts = std::move(spec.mounts)};
}

Network OwnBackend::network() {
  const std::shared_lock held{network_mutex_};
  return network_;
}

// The old one goes first, for its ports. A failure leaves no network at all.
void OwnBackend::set_network(const Network& network) {
  check_network(network);
  const std::lock_guard held{network_mutex_};
  const bool had_proxy = std::exchange(network_, {}).has_proxy();
  gateway_.reset();
  if (!had_proxy && !network.has_proxy() && network.publish.empty()) return;
  init().ask(exec::Listen{network.has_proxy()})->finish("cannot give a network to the sandbox");
  if (!network.has_proxy() && network.publish.empty()) return;
  const auto& options = manifest_.options;
  gateway_ =
      std::make_unique<net::Gateway>(Installation{options.locations}.proxy(),
                                     net::Order{network, options.upstream ? *options.upstream : net::own_upstream()},
                                     [this](int socket) { join_to_init(socket); });
  network_ = gateway_->network();
  for (const auto& port : network_.publish) {
    if (options.progress) options.progress("publishing " + port.text());
  }
}

net::Traffic OwnBackend::traffic_since(Clock::time_point time) {
  const std::shared_lock held{network_mutex_};
  return gateway_ ? gateway_->traffic_since(time) : net::Traffic{};
}

void OwnBackend::capture(const Likeness& blank, const std::function<void()>& then) {
  guest_->snapshot(blank.state.get(), blank.changes.get(), memory_to_write(blank), then);
}

}  // namespace thaw
