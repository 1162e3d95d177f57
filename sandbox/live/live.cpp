#include "thaw/live.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <set>
#include <tuple>

#include "base/io.h"
#include "base/json.h"
#include "base/random_name.h"
#include "base/timeline.h"
#include "sandbox/images/mounts.h"
#include "sandbox/live/client.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"

namespace thaw {

std::string Listing::json() const {
  constexpr std::array kStates{"running", "paused", "saved"};
  Json object{{"name", name}, {"state", kStates.at(static_cast<std::size_t>(state))}};
  if (problem.empty()) {
    const auto seconds = std::chrono::system_clock::to_time_t(created);
    std::tm utc{};
    std::array<char, 64> text{};
    std::strftime(text.data(), text.size(), "%FT%TZ", ::gmtime_r(&seconds, &utc));
    object.update({{"image", image},
                   {"memory_bytes", memory_bytes},
                   {"disk_bytes", disk_bytes},
                   {"cpus", cpus},
                   {"created", text.data()},
                   {"ports", Json::array()}});
    for (const auto& port : ports) {
      object["ports"].push_back(
          {{"address", port.address}, {"host_port", port.host_port}, {"guest_port", port.guest_port}});
    }
  } else {
    object["problem"] = problem;
  }
  return dump(object);
}

namespace {

using keeper::Reply;
using keeper::Request;
using keeper::Start;

// Some may be of keepers that have been killed.
std::set<std::string> known_ids(const Installation& installation) {
  const auto running = list_folder(installation.home() + "/running");
  const auto paused = SnapshotStore{installation.locations()}.names(SnapshotKind::kPaused);
  std::set<std::string> ids{running.begin(), running.end()};
  ids.insert(paused.begin(), paused.end());
  return ids;
}

BadInput no_such(const std::string& id) {
  return BadInput{"there is no sandbox ", quote(id), "; it may have expired, see thaw ls"};
}

std::string whole_id(const Installation& installation, const std::string& start) {
  if (start.size() == kRandomNameSize && is_hex(start)) return start;
  auto ids = known_ids(installation);
  std::erase_if(ids, [&](const std::string& id) { return start.empty() || !id.starts_with(start); });
  if (ids.size() > 1) throw BadInput{quote(start), " begins the ids of ", ids.size(), " sandboxes; give more of it"};
  if (ids.empty()) throw no_such(start);
  return *ids.begin();
}

Snapshot open_paused(const Installation& installation, const std::string& id) {
  const SnapshotStore store{installation.locations()};
  if (!store.has(SnapshotKind::kPaused, id)) throw no_such(id);
  return store.open(SnapshotKind::kPaused, id);
}

std::string start_new(const Installation& installation, Start start, std::span<const int> fds) {
  start.id = random_name();
  start.options.locations = installation.locations();
  if (!keeper::launch(installation, start, fds)) throw std::runtime_error{concat("the id ", start.id, " is taken")};
  return start.id;
}

void describe(Listing& listing, const auto& find_manifest) {
  try {
    const auto manifest = read_manifest(find_manifest().get());
    listing.image = manifest.options.image;
    listing.memory_bytes = manifest.options.memory_bytes;
    listing.disk_bytes = manifest.options.disk_bytes;
    listing.cpus = manifest.options.cpus;
    listing.ports = manifest.options.network.value_or(Network{}).publish;
    listing.created = std::chrono::system_clock::time_point{manifest.created};
  } catch (const std::runtime_error& error) {
    listing.problem = error.what();
  }
}

}  // namespace

std::string LiveSandboxes::create(SandboxOptions options, const Expiry& expiry) const {
  if (!options.defaults.tools.empty()) throw BadInput{"a live sandbox cannot keep tools; give them to each command"};
  for (const auto time : {expiry.idle, expiry.lifetime}) {
    if (time.count() <= 0 || time > kForever) throw BadInput{"--idle, --lifetime: give a time from 1ms to 50 years"};
  }
  check_mounts(options.mounts, UserAndDir{options.defaults});
  for (auto& mount : options.mounts) mount = {std::filesystem::absolute(mount.host_path), mount.guest_path};
  const auto manifest = write_manifest(memory_file(), {.options = options, .created = unix_time(), .expiry = expiry});
  return start_new(Installation{locations_}, {.options = std::move(options)}, std::array{manifest.get()});
}

Sandbox LiveSandboxes::attach(const std::string& id) const {
  const Installation installation{locations_};
  const auto whole = whole_id(installation, id);
  if (auto backend = keeper::attach(installation, whole)) return Sandbox{std::move(backend)};
  if (!SnapshotStore{locations_}.has(SnapshotKind::kPaused, whole)) throw no_such(id);
  throw BadInput{"the sandbox ", whole, " is paused; run thaw resume ", whole};
}

void LiveSandboxes::pause(const std::string& id) const {
  const Installation installation{locations_};
  const auto whole = whole_id(installation, id);
  with_context("cannot pause " + whole, [&] {
    const auto end = keeper::Client{installation, whole}.ask(Request::Type::kPause).message;
    // An earlier pause may be on disk, which must not pass for this one.
    if (end != keeper::kPaused && end != keeper::kNotRunning) throw std::runtime_error{end};
  });
  if (!SnapshotStore{locations_}.has(SnapshotKind::kPaused, whole)) throw no_such(id);
}

void LiveSandboxes::resume(const std::string& id) const {
  const Installation installation{locations_};
  const Start start{.id = whole_id(installation, id),
                    .from = Start::From::kPause,
                    .options = {.locations = installation.locations()}};
  const auto is_running = [&] {
    return keeper::Client{installation, start.id}.ask(Request::Type::kDescribe).type == Reply::Type::kYes;
  };
  // A keeper that holds the name answers only when it has started, or has finished a pause.
  for (bool launched = false; !launched && !is_running();) {
    if (!SnapshotStore{locations_}.has(SnapshotKind::kPaused, start.id)) throw no_such(id);
    with_context(cannot_resume(start.id), [&] { launched = keeper::launch(installation, start, {}); });
  }
}

std::vector<std::string> LiveSandboxes::fork(const std::string& id, unsigned count) const {
  const Installation installation{locations_};
  const auto whole = whole_id(installation, id);
  const auto original = keeper::attach(installation, whole);
  auto snapshot = original ? snapshot_for_fork(*original, original->manifest()) : open_paused(installation, whole);
  std::vector<std::string> ids;
  try {
    with_context("cannot fork " + whole, [&] {
      auto manifest = read_manifest(snapshot.manifest.get());
      manifest.created = unix_time();
      manifest.lived = {};
      give_up_ports(manifest);
      snapshot.manifest = write_manifest(memory_file(), manifest);
      while (ids.size() < count)
        ids.push_back(start_new(installation, {.from = Start::From::kSnapshot}, keeper::fds_of(snapshot)));
    });
  } catch (...) {
    for (const auto& copy : ids) keeper::Client{installation, copy}.ask(Request::Type::kRemove);
    throw;
  }
  return ids;
}

void LiveSandboxes::save(const std::string& id, const std::string& name) const {
  const Installation installation{locations_};
  const auto whole = whole_id(installation, id);
  if (auto backend = keeper::attach(installation, whole)) {
    Sandbox{std::move(backend)}.save(name);
    return;
  }
  auto snapshot = open_paused(installation, whole);
  const SnapshotStore store{locations_};
  with_context("cannot save " + quote(name), [&] {
    SnapshotStore::Draft draft{store, SnapshotKind::kSaved, name};
    snapshot.manifest = write_manifest(draft.make("manifest"), for_saving(read_manifest(snapshot.manifest.get())));
    draft.commit(snapshot);
  });
}

std::vector<Listing> LiveSandboxes::list() const {
  const Installation installation{locations_};
  const SnapshotStore store{locations_};
  std::vector<Listing> found;
  for (const auto& id : known_ids(installation)) {
    Listing listing{.name = id};
    describe(listing, [&] {
      auto answer = keeper::Client{installation, id}.ask(Request::Type::kDescribe);
      if (answer.type == Reply::Type::kYes) return std::move(answer.fds.at(0));
      listing.state = Listing::State::kPaused;
      return store.open(SnapshotKind::kPaused, id).manifest;
    });
    if (listing.state == Listing::State::kRunning || store.has(SnapshotKind::kPaused, id))
      found.push_back(std::move(listing));
  }
  std::ranges::sort(found, {}, [](const Listing& listing) { return std::tie(listing.created, listing.name); });
  for (const auto& name : store.names(SnapshotKind::kSaved)) {
    describe(found.emplace_back(name, Listing::State::kSaved),
             [&] { return store.open(SnapshotKind::kSaved, name).manifest; });
  }
  return found;
}

void LiveSandboxes::remove(const std::string& name) const {
  const Installation installation{locations_};
  const SnapshotStore store{locations_};
  if (store.remove(SnapshotKind::kSaved, name)) return;
  const auto id = whole_id(installation, name);
  while (keeper::Client{installation, id}.ask(Request::Type::kRemove).type != Reply::Type::kYes) {
    // Holding the name keeps a resume away.
    if (const auto held = listen_abstract(keeper::socket_name(installation.home(), id))) {
      if (!store.remove(SnapshotKind::kPaused, id)) throw no_such(name);
      return;
    }
  }
}

}  // namespace thaw
