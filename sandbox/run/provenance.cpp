#include "sandbox/run/provenance.h"

#include <ranges>

#include "base/jail/gaps.h"
#include "base/text.h"
#include "sandbox/store/bytes.h"

namespace thaw {
namespace {

// Changes with the encoding below, so that no old digest stands for a new request.
constexpr std::string_view kEncoding = "thaw request 1";

void add_list(Digest& digest, const auto& items) {
  digest.add_field(std::ranges::size(items));
  for (const auto& item : items) digest.add_field(item);
}

void add_program(Digest& digest, const Command& command) {
  add_list(digest, command.argv);
  digest.add_field(command.code ? "code" : "command");
  if (const auto& code = command.code) {
    digest.add_field(code->source);
    digest.add_field(code->language ? language_name(*code->language) : "");
    digest.add_field(code->file_name);
  }
  digest.add_field(command.context ? "cell " + *command.context : "");
  digest.add_field(command.terminal ? concat(command.terminal->rows, 'x', command.terminal->columns) : "");
  add_list(digest, std::views::keys(command.env));
  add_list(digest, std::views::values(command.env));
  add_list(digest, std::views::keys(command.secrets));
  add_list(digest, std::views::keys(command.tools));
  digest.add_field(command.user.value_or(""));
  digest.add_field(command.workdir.value_or(""));
}

void add_limits(Digest& digest, const Limits& limits) {
  digest.add_field(concat(limits.timeout.count(), ' ', limits.cpu_time ? concat(limits.cpu_time->count()) : "-", ' ',
                          limits.memory_bytes, ' ', limits.disk_bytes, ' ', limits.cpus, ' ', limits.processes, ' ',
                          limits.output_bytes ? concat(*limits.output_bytes) : "-", ' ', limits.artifact_bytes));
}

}  // namespace

Provenance provenance_of(const Recipe& recipe) {
  const auto& command = recipe.command;
  const Limits limits{.timeout = command.timeout.value_or(kForever),
                      .cpu_time = command.cpu_time,
                      .memory_bytes = recipe.sandbox.memory_bytes,
                      .disk_bytes = recipe.sandbox.disk_bytes,
                      .cpus = recipe.sandbox.cpus,
                      .processes = command.processes.value_or(0),
                      .output_bytes = command.output_limit,
                      .artifact_bytes = command.artifact_limit.value_or(0)};
  Digest digest{command.secrets};
  digest.add_field(kEncoding);
  digest.add_field(recipe.image);
  digest.add_field(recipe.sandbox.from);
  add_program(digest, command);
  add_limits(digest, limits);
  digest.add_field(recipe.inputs.size());
  for (const auto& input : recipe.inputs) {
    digest.add_field(input.name);
    digest.add_field(input.guest_path);
    digest.add_field(input.digest);
  }
  digest.add_field(recipe.input_digest);
  for (const auto& mount : recipe.sandbox.mounts)
    digest.add_field(concat("mount ", mount.digest, ' ', mount.guest_path));
  const auto network = recipe.sandbox.network.value_or(Network{});
  for (const auto& rule : network.allow) digest.add_field("allow " + rule);
  return {.image = recipe.image, .request = digest.finish(), .limits = limits, .jail = recipe.jail};
}

std::map<std::string, bool> jail_of(const Sandbox& sandbox) {
  std::map<std::string, bool> layers;
  for (const auto layer : jail::kLayers) layers.emplace(layer, !sandbox.jail_gaps().contains(std::string{layer}));
  return layers;
}

}  // namespace thaw
