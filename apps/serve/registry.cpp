#include "apps/serve/registry.h"

#include "apps/serve/log.h"
#include "apps/serve/tokens.h"

namespace thaw::serve {
namespace {

void log_failed_pause(const SandboxEntry& sandbox, const std::exception& error) {
  log_event("pause_failed",
            {{"sandbox", short_id(sandbox.id())}, {"error", hide_secrets(error.what(), {{"id", sandbox.id()}})}});
}

}  // namespace

Registry::Registry(Launcher& launcher, RecordStore& records) : launcher_{launcher}, records_{records} {
  for (const auto& [name, description] : records.all()) {
    if (name != RecordStore::paused_name(description.id)) continue;
    sandboxes_.add(description.id, std::make_shared<SandboxEntry>(launcher, records, description, nullptr));
  }
}

std::shared_ptr<SandboxEntry> Registry::add(Description description, std::shared_ptr<RunningSandbox> machine,
                                            std::chrono::seconds timeout) {
  const auto id = description.id = new_id();
  description.access_token = new_token();
  description.traffic_token = new_token();
  description.started = wall_clock();
  description.ends = description.started + timeout;
  description.cpus = machine->options().cpus;
  description.memory_bytes = machine->options().memory_bytes;
  description.disk_bytes = machine->options().disk_bytes;
  auto sandbox = sandboxes_.add(
      id, std::make_shared<SandboxEntry>(launcher_, records_, std::move(description), std::move(machine)));
  if (!is_closed_) return sandbox;
  kill(id);
  throw http::Error{503, "the server is stopping"};
}

bool Registry::kill(const std::string& id) {
  const auto sandbox = sandboxes_.remove(id);
  return sandbox && sandbox->kill();
}

void Registry::expire_those_due(http::Workers& workers) {
  for (const auto& sandbox : all()) {
    if (!sandbox->is_due() || sandbox->is_expiring.exchange(true)) continue;
    if (!workers.try_run([this, sandbox] { expire(*sandbox); })) sandbox->is_expiring = false;
  }
}

void Registry::expire(SandboxEntry& sandbox) {
  try {
    sandbox.expire();
  } catch (const std::exception& error) {
    log_failed_pause(sandbox, error);
  }
  const auto state = sandbox.state();
  if (state == SandboxEntry::State::kOver) sandboxes_.remove(sandbox.id());
  if (state != SandboxEntry::State::kRunning) {
    log_event(state == SandboxEntry::State::kOver ? "ended" : "paused", {{"sandbox", short_id(sandbox.id())}});
  }
  sandbox.is_expiring = false;
}

void Registry::close() {
  is_closed_ = true;
  for (const auto& sandbox : all()) {
    try {
      sandbox->close();
    } catch (const std::exception& error) {
      log_failed_pause(*sandbox, error);
    }
  }
}

}  // namespace thaw::serve
