#include "apps/serve/launcher.h"

#include "base/error.h"
#include "base/units.h"

namespace thaw::serve {
namespace {

SandboxOptions without_network(SandboxOptions options) {
  options.network = options.from.empty() ? std::nullopt : std::optional{Network{}};
  return options;
}

SandboxOptions try_out(const Request& base) {
  if (base.sandbox.network) check_network(*base.sandbox.network);
  check_host_paths(base);
  return Sandbox{without_network(base.sandbox)}.with(base.command).options();
}

template <typename Value>
void check_limit(const char* name, const std::optional<Value>& wanted, const std::optional<Value>& most) {
  if (wanted && most && *wanted > *most) throw http::Error{400, name, ": that is more than this server allows"};
}

}  // namespace

// The count is the limit that clients meet. The pool's bound only makes a start wait once teardowns have fallen behind.
Launcher::Launcher(Request base, std::size_t max_sandboxes, std::size_t pool_size)
    : base_{std::move(base)},
      actual_{try_out(base_)},
      slots_{max_sandboxes},
      pool_{without_network(base_.sandbox),
            {.size = pool_size, .memory_bytes = (max_sandboxes + pool_size + 1) * actual_.memory_bytes}} {}

bool Launcher::is_image(const std::string& name) const {
  try {
    image_digest({.image = name, .locations = locations()});
    return true;
  } catch (const BadInput&) {
    return false;
  }
}

Request Launcher::from_image(const std::string& name) const {
  auto request = base_;
  request.sandbox.image = name;
  request.sandbox.from.clear();
  return request;
}

// It has its files and mounts.
Request Launcher::from_saved(const std::string& name) const {
  auto request = base_;
  request.sandbox.from = name;
  request.sandbox.cold = false;
  request.sandbox.mounts.clear();
  request.files.clear();
  return request;
}

void Launcher::check_limits(const Command& command) const {
  const auto& most = base_.command;
  check_limit("timeout", command.timeout, most.timeout);
  check_limit("cpu_time", command.cpu_time, most.cpu_time);
  check_limit("processes", command.processes, most.processes);
  check_limit("output_limit", command.output_limit, std::optional{most.output_limit.value_or(64 * kMiB)});
  check_limit("artifact_limit", command.artifact_limit, most.artifact_limit);
}

void Launcher::check_shape(const SandboxOptions& options) const {
  const auto shape_of = [](const SandboxOptions& of) {
    return std::tie(of.image, of.memory_bytes, of.disk_bytes, of.cpus);
  };
  if (!options.from.empty()) {
    if (shape_of(options) == shape_of(base_.sandbox)) return;
    throw http::Error{400, "a saved sandbox goes on as it was; leave out the image, memory, disk and CPUs"};
  }
  const auto refuse = [](const char* name, const std::string& most) {
    return http::Error{400, name, ": this server allows up to ", most};
  };
  if (options.memory_bytes > actual_.memory_bytes) throw refuse("memory", format_size(actual_.memory_bytes));
  if (options.disk_bytes > actual_.disk_bytes) throw refuse("disk", format_size(actual_.disk_bytes));
  if (options.cpus > actual_.cpus) throw refuse("cpus", concat(actual_.cpus));
}

Network Launcher::network_for(const NetworkRestriction& restriction) const {
  auto network = base_.sandbox.network.value_or(Network{});
  network.only = restriction.only;
  network.deny = restriction.deny;
  if (network.only || !network.deny.empty()) check_network(network);
  const bool allows_nothing = restriction.is_off || !network.has_proxy() || (network.only && network.only->empty());
  return allows_nothing ? Network{} : network;
}

Quota::Slot Launcher::take_slot() {
  if (auto slot = slots_.take()) return slot;
  throw http::Error{429, "this server runs up to ", slots_.limit(), " sandboxes at once; kill or pause some"};
}

std::shared_ptr<RunningSandbox> Launcher::start(SandboxOptions options, const NetworkRestriction& restriction) {
  options = without_network(std::move(options));
  if (auto network = network_for(restriction); network.has_proxy()) options.network = std::move(network);
  auto slot = take_slot();
  // Another saved sandbox may be larger than the pool's bound has room for.
  if (options.from != base_.sandbox.from && !options.from.empty()) {
    return std::make_shared<RunningSandbox>(Sandbox{options}, std::move(slot));
  }
  return std::make_shared<RunningSandbox>(pool_.take(options), std::move(slot));
}

std::vector<std::shared_ptr<RunningSandbox>> Launcher::fork(const RunningSandbox& original, unsigned count) {
  std::vector<Quota::Slot> slots;
  while (slots.size() < count) slots.push_back(take_slot());
  std::vector<std::shared_ptr<RunningSandbox>> copies;
  for (auto& copy : original.handle().fork(count)) {
    copies.push_back(std::make_shared<RunningSandbox>(std::move(copy), std::move(slots.at(copies.size()))));
  }
  return copies;
}

}  // namespace thaw::serve
