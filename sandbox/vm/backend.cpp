#include "sandbox/vm/backend.h"

#include "base/io.h"
#include "base/timeline.h"
#include "guest/protocol/tunnel.h"
#include "sandbox/images/mounts.h"
#include "sandbox/images/warm_up.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"
#include "sandbox/vm/scratch_disk.h"
#include "sandbox/vm/templates.h"

namespace thaw {
namespace {

std::vector<UniqueFd> duplicates_of(const std::vector<UniqueFd>& files) {
  std::vector<UniqueFd> copies;
  copies.reserve(files.size());
  for (const auto& file : files) copies.push_back(duplicate(file.get()));
  return copies;
}

}  // namespace

constexpr std::array<Snapshot::Part, 6> Snapshot::kParts{{{"manifest", &Snapshot::manifest},
                                                          {"state", &Snapshot::state},
                                                          {"changes", &Snapshot::changes},
                                                          {"memory", &Snapshot::memory},
                                                          {"image", &Snapshot::image},
                                                          {"working-set", &Snapshot::working_set}}};

Snapshot Backend::new_snapshot(const Manifest& manifest, const MakeFile& make) const {
  return {.manifest = write_manifest(make("manifest"), manifest),
          .state = make("state"),
          .changes = make("changes"),
          .memory = base_.memory ? duplicate(base_.memory.get()) : make("memory"),
          .image = duplicate(base_.image.get()),
          .working_set = duplicate(base_.working_set.get()),
          .mounts = duplicates_of(base_.mounts)};
}

Snapshot snapshot_for_fork(Backend& backend, const Manifest& manifest) {
  const auto& options = manifest.options;
  const auto make = [&](std::string_view name) {
    const bool holds_disk = name == "changes" && needs_scratch_disk(options.disk_bytes, options.memory_bytes);
    return holds_disk ? nameless_file(Installation{options.locations}.scratch_folder()) : memory_file();
  };
  auto snapshot = backend.new_snapshot(manifest, make);
  backend.capture(snapshot);
  return snapshot;
}

LocalBackend::LocalBackend(const SandboxOptions& options) {
  const auto requested = Clock::now();
  check_defaults(options.defaults);
  check_mounts(options.mounts, UserAndDir{options.defaults});
  if (options.network) check_network(*options.network);
  if (!options.from.empty()) {
    if (options.cold) throw BadInput{"a saved sandbox cannot boot; leave out --cold or --from"};
    const auto saved = SnapshotStore{options.locations}.open(SnapshotKind::kSaved, options.from);
    with_context(cannot_resume(options.from), [&] { resume_from(options, saved, requested); });
    return;
  }
  VmSpec spec{options};
  prepare(spec, options);
  if (options.cold) {
    vm_ = std::make_unique<Vm>(spec, requested);
    images::start_warm_up(init(), spec.image_settings);
  } else {
    vm_ = clone_template(spec, options.workload, requested, options.progress);
  }
  attach_mounts_and_network(spec, 0);
}

LocalBackend::LocalBackend(const SandboxOptions& options, const Snapshot& snapshot) {
  resume_from(options, snapshot, Clock::now());
}

LocalBackend::LocalBackend(const SandboxOptions& options, Asset image) {
  VmSpec spec{options, std::move(image)};
  prepare(spec, options);
  vm_ = std::make_unique<Vm>(spec, Clock::now());
  attach_mounts_and_network(spec, 0);
}

// The gateway's thread may be waiting for the monitor.
LocalBackend::~LocalBackend() { vm_->monitor().kill(); }

void LocalBackend::prepare(VmSpec& spec, const SandboxOptions& options) {
  manifest_ = {.options = options, .image_digest = spec.image.digest, .created = unix_time()};
  pack_mounts(spec, manifest_.options);
}

void LocalBackend::resume_from(const SandboxOptions& options, const Snapshot& snapshot, Clock::time_point requested) {
  manifest_ = read_manifest(snapshot.manifest.get());
  auto& own = manifest_.options;
  const auto mounted = own.mounts.size();
  if (snapshot.mounts.size() != mounted) throw BadInput{"a file of its mounts is missing; see thaw verify"};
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
  VmSpec spec{own, Asset{.file = duplicate(snapshot.image.get()), .digest = manifest_.image_digest}};
  spec.mounts = duplicates_of(snapshot.mounts);
  pack_mounts(spec, own);
  SnapshotFiles files{duplicate(snapshot.state.get()), duplicate(snapshot.memory.get()),
                      duplicate(snapshot.changes.get()), duplicate(snapshot.working_set.get())};
  vm_ = std::make_unique<Vm>(spec, std::move(files), Vm::Origin::kSaved, requested);
  attach_mounts_and_network(spec, mounted);
}

// `mounted` is how many of its mounts the guest has already.
void LocalBackend::attach_mounts_and_network(VmSpec& spec, std::size_t mounted) {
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
  auto snapshot = vm_->take_base();
  base_ = {.memory = std::move(snapshot.memory),
           .image = std::move(spec.image.file),
           .working_set = std::move(snapshot.working_set),
           .mounts = std::move(spec.mounts)};
}

Network LocalBackend::network() {
  const std::shared_lock held{network_mutex_};
  return network_;
}

// The old one goes first, for its ports. A failure leaves no network at all.
void LocalBackend::set_network(const Network& network) {
  check_network(network);
  const std::lock_guard held{network_mutex_};
  const bool had_proxy = std::exchange(network_, {}).has_proxy();
  gateway_.reset();
  if (!had_proxy && !network.has_proxy() && network.publish.empty()) return;
  init().ask(exec::Listen{network.has_proxy()})->finish("cannot give a network to the sandbox");
  if (!network.has_proxy() && network.publish.empty()) return;
  const auto& options = manifest_.options;
  gateway_ = std::make_unique<net::Gateway>(
      Installation{options.locations}.proxy(),
      net::ProxyConfig{network, options.upstream ? *options.upstream : net::own_upstream()},
      [this](int socket) { join_to_init(socket); });
  network_ = gateway_->network();
  for (const auto& port : network_.publish) {
    if (options.progress) options.progress("publishing " + port.text());
  }
}

net::Traffic LocalBackend::traffic_since(Clock::time_point time) {
  const std::shared_lock held{network_mutex_};
  return gateway_ ? gateway_->traffic_since(time) : net::Traffic{};
}

void LocalBackend::capture(const Snapshot& blank, const std::function<void()>& then) {
  vm_->snapshot(blank.state.get(), blank.changes.get(), memory_to_write(blank), then);
}

}  // namespace thaw
