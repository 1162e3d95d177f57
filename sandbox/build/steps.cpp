#include "sandbox/build/steps.h"

#include <ranges>

#include "base/io.h"
#include "base/units.h"
#include "guest/protocol/files.h"
#include "sandbox/images/pack_request.h"
#include "sandbox/images/warm_up.h"
#include "sandbox/model/policy.h"

namespace thaw::images {
namespace {

// The proxy runs even with no rule, so that a step which wants the network is told why it has none.
SandboxOptions options_for(const BuildOptions& options, const Locations& locations) {
  const auto& wanted = options.sandbox;
  auto network = wanted.network.value_or(Network{});
  network.always_proxy = true;
  return {.memory_bytes = wanted.memory_bytes,
          .disk_bytes = wanted.disk_bytes,
          .cpus = wanted.cpus,
          .defaults = {.secrets = options.secrets, .timeout = options.timeout},
          .locations = locations,
          .require_jail = wanted.require_jail,
          .network = network,
          .upstream = wanted.upstream};
}

std::string describe_end(const Outcome& outcome) {
  switch (outcome.status) {
    case Status::kTimeout: return "ran out of time; `timeout` allows more";
    case Status::kOutOfMemory: return "ran out of memory; `memory_bytes` allows more";
    case Status::kVmFailure: return "lost its sandbox: " + outcome.failure;
    default: return concat("exited with ", outcome.shell_code());
  }
}

// A request for such a URL never reaches the proxy, which therefore cannot explain it.
std::string explain_loopback(const Command& command, const Network& network) {
  const auto text = joined(command.argv, " ") + joined(std::views::values(command.env), " ");
  const net::Policy policy{network};
  for (const auto& name : policy.forwards().empty() ? policy.not_for_the_proxy() : std::vector<std::string>{}) {
    if (text.find(concat("://", name, ':')) == std::string::npos) continue;
    return concat("; ", name, " is the step's own sandbox, and no rule allows the host's; add ", name,
                  ":PORT to `allow`");
  }
  return "";
}

std::optional<FileInfo::Kind> kind_at(const GuestFiles& files, const std::string& path) {
  try {
    return files.inspect(path, 0).at(0).kind;
  } catch (const FileError&) {
    return std::nullopt;
  }
}

}  // namespace

BuildSandbox::BuildSandbox(const BuildOptions& options, const Locations& locations, Asset image)
    : BuildSandbox{options, std::make_unique<LocalBackend>(options_for(options, locations), std::move(image))} {}

BuildSandbox::BuildSandbox(const BuildOptions& options, std::unique_ptr<Backend> backend)
    : options_{options}, init_{*backend->init()}, files_{init_, {.user = "root"}}, sandbox_{std::move(backend)} {
  for (const char* table : {"/etc/passwd", "/etc/group"}) {
    auto text = files_.read_whole(table, 16 * kMiB);
    const auto mark = text.find(kAddedAccount);
    if (mark == std::string::npos) continue;
    const auto start = text.rfind('\n', mark) + 1;
    files_.write({.path = table, .mode = 0644}, text.erase(start, text.find('\n', mark) + 1 - start));
  }
}

void BuildSandbox::carry_out(const Step& step) {
  const auto& settings = step.settings;
  if (step.instruction.kind == Instruction::Kind::kCopy) return copy(step);
  if (!settings.workdir.empty()) make_folder(settings.workdir, find_account(init_, settings.user).ids, 0755);
  if (step.instruction.kind == Instruction::Kind::kRun) run(step);
}

void BuildSandbox::run(const Step& step) {
  const auto command = command_of_image(init_, step.settings, step.argv);
  const auto result = sandbox_.start(command).stream(options_.on_output);
  has_used_network_ =
      has_used_network_ || result.connections_truncated || (result.connections && !result.connections->empty());
  if (result.shell_code() == 0) return;
  auto message = "the command " + describe_end(result);
  for (const auto& problem : connection_problems(result)) message += "; " + problem;
  throw_error(result.status == Status::kVmFailure ? ErrorKind::kGuest : ErrorKind::kRequest,
              message + explain_loopback(command, options_.sandbox.network.value_or(Network{})));
}

// One that is there stays as it is.
void BuildSandbox::make_folder(const std::string& path, exec::User owner, std::uint32_t mode) {
  if (files_.is_folder(path)) return;
  if (const auto end = path.rfind('/', path.size() - 2); end != 0) make_folder(path.substr(0, end), owner, 0755);
  files_.write({.path = path, .kind = exec::Entry::Kind::kFolder});
  Operation{init_, exec::Give{path, owner, mode}}.finish(cannot("write", path));
}

void BuildSandbox::copy(const Step& step) {
  auto owner = step.owner.empty() ? exec::User{} : find_account(init_, step.owner).ids;
  if (parse_number(step.owner)) owner.gid = owner.uid;
  const bool is_into_folder = step.target.ends_with('/') || files_.is_folder(step.target);
  for (const auto& [name, files] : step.sources) {
    const bool is_folder = S_ISDIR(files.front().status.st_mode);
    make_folder(is_into_folder || is_folder ? step.target : step.target.substr(0, step.target.rfind('/') + 1), owner,
                0755);
    const auto top = is_into_folder && !is_folder ? concat(step.target, '/', name) : step.target;
    for (const auto& file : files) put(file, top + file.path, owner, step.mode);
  }
}

void BuildSandbox::put(const ContextFile& file, const std::string& path, exec::User owner,
                       std::optional<std::uint32_t> mode) {
  const auto& status = file.status;
  const auto permissions = mode.value_or(status.st_mode & ALLPERMS);
  const auto there = kind_at(files_, path);
  if (S_ISDIR(status.st_mode)) {
    if (there != FileInfo::Kind::kFolder || file.path.empty()) return make_folder(path, owner, permissions);
    return Operation{init_, exec::Give{path, owner, permissions}}.finish(cannot("write", path));
  }
  if (there && there != FileInfo::Kind::kFolder) files_.remove(path);  // A link is not to be written through.
  if (S_ISLNK(status.st_mode)) {
    files_.write({.path = path, .kind = exec::Entry::Kind::kLink, .target = file.target});
    return Operation{init_, exec::Give{path, owner}}.finish(cannot("write", path));
  }
  const auto source = file.open();
  Upload upload{files_.create({.path = path, .mode = permissions, .modified_ns = to_nanoseconds(status.st_mtim)}),
                cannot("write", path)};
  std::vector<char> buffer(256 * kKiB);
  while (const auto count = read_some(source.get(), buffer)) upload.write({buffer.data(), count});
  upload.finish();
  Operation{init_, exec::Give{path, owner, permissions}}.finish(cannot("write", path));
}

void BuildSandbox::export_to(int file) {
  write_all(file, kStepHeader);
  Operation operation{init_, exec::Export{}};
  for (std::uint64_t size = 0; const auto piece = operation.read();) {
    size += piece->data.size();
    if (size > options_.import.size_limit) {
      throw RequestError{"its files take more than ", format_size(options_.import.size_limit),
                         "; `size_limit` allows more"};
    }
    write_all(file, piece->data);
  }
  operation.finish("cannot read the step's files");
}

}  // namespace thaw::images
