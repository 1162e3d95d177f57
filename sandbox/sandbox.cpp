#include "thaw/sandbox.h"

#include <csignal>

#include "base/io.h"
#include "base/units.h"
#include "sandbox/files/copy.h"
#include "sandbox/quiet_thread.h"
#include "sandbox/store.h"
#include "sandbox/stored_files.h"

namespace thaw {
namespace {

Manifest manifest_of(const Backend& backend, const SandboxOptions& options) {
  auto manifest = backend.manifest();
  manifest.options = options;
  return for_saving(std::move(manifest));
}

}  // namespace

std::string image_digest(const SandboxOptions& options) {
  if (options.from.empty()) return Installation{options.locations}.image(options.image).digest;
  const auto saved = Store{options.locations}.open(Shelf::kSaved, options.from);
  std::string digest;
  failing_as(cannot_resume(options.from), [&] { digest = read_manifest(saved.manifest.get()).image_digest; });
  return digest;
}

Sandbox::Sandbox(const SandboxOptions& options) : Sandbox{std::make_unique<OwnBackend>(options)} {}
Sandbox::Sandbox(std::unique_ptr<Backend> backend)
    : backend_{std::move(backend)}, options_{backend_->manifest().options} {}
Sandbox::Sandbox(std::shared_ptr<Backend> backend, SandboxOptions options)
    : backend_{std::move(backend)}, options_{std::move(options)} {}
Sandbox::Sandbox(Sandbox&&) noexcept = default;
Sandbox& Sandbox::operator=(Sandbox&&) noexcept = default;
Sandbox::~Sandbox() = default;

const std::vector<Phase>& Sandbox::phases() const { return backend_->phases(); }
std::string Sandbox::image_digest() const { return backend_->manifest().image_digest; }
bool Sandbox::is_running() const { return backend_->init().is_open(); }

const jail::Gaps& Sandbox::jail_gaps() const { return backend_->jail_gaps(); }

void Sandbox::require_jail() const {
  if (!jail_gaps().empty()) throw std::runtime_error{jail::describe_refusal(jail_gaps())};
}

Sandbox Sandbox::with(const Command& defaults) const {
  auto options = options_;
  options.defaults = lay_over(defaults, options_.defaults);
  check_defaults(options.defaults);
  return {backend_, std::move(options)};
}

// A secret that this command does not get as a variable may still be in a file.
Process Sandbox::start(const Command& command) {
  if (command.context && !command.secrets.empty()) {
    throw BadInput{"an interpreter would keep a cell's secret, for later cells to print; give it to the sandbox"};
  }
  return backend_->init().start(lay_over(command, options_.defaults),
                                {.masked = options_.defaults.secrets, .disk_bytes = options_.disk_bytes});
}

Result Sandbox::run(Command command, std::string_view input) {
  command.has_input = !input.empty();
  auto process = start(command);
  const auto feed = [&] {
    process.write(input);
    process.close_input();
  };
  if (input.size() <= exec::kInputWindow) {
    if (command.has_input) feed();
    return process.collect();
  }

  // More than the first credit, so the command may want its output read before it takes the rest.
  auto feeder = start_quiet_thread(feed);
  try {
    auto result = process.collect();
    feeder.join();
    return result;
  } catch (...) {
    process.signal(SIGKILL);
    feeder.join();
    throw;
  }
}

Result Sandbox::eval(std::string source, Language language) {
  return run({.code = Code{std::move(source), language}, .context = "default"});
}

void Sandbox::write_file(const std::string& path, std::string_view contents, std::uint32_t mode) {
  backend_->init().files(options_.defaults).write({.path = path, .mode = mode}, contents);
}

std::string Sandbox::read_file(const std::string& path, std::uint64_t limit) {
  std::string contents;
  const auto keep = [&](std::string_view data) { return (contents += data).size() <= limit; };
  if (backend_->init().files(options_.defaults).read(path, keep)) return contents;
  throw BadInput{cannot("read", path), ": it is larger than ", format_size(limit)};
}

void Sandbox::make_folder(const std::string& path, std::uint32_t mode) {
  backend_->init().files(options_.defaults).write({.path = path, .kind = exec::Entry::Kind::kFolder, .mode = mode});
}

void Sandbox::make_link(const std::string& path, const std::string& target) {
  backend_->init().files(options_.defaults).write({.path = path, .kind = exec::Entry::Kind::kLink, .target = target});
}

bool Sandbox::is_folder(const std::string& path) { return backend_->init().files(options_.defaults).is_folder(path); }

void Sandbox::copy_in(const std::string& from, const std::string& to) {
  thaw::copy_in(backend_->init().files(options_.defaults), from, to);
}

void Sandbox::copy_out(const std::string& from, const std::string& to) {
  const auto room = options_.disk_bytes + options_.memory_bytes + file_size(backend_->base().image.get());
  thaw::copy_out(backend_->init().files(options_.defaults), from, to, room);
}

std::vector<Sandbox> Sandbox::fork(unsigned count) {
  const auto likeness = capture_briefly(*backend_, manifest_of(*backend_, options_));
  std::vector<Sandbox> copies;
  while (copies.size() < count) copies.emplace_back(std::make_unique<OwnBackend>(options_, likeness));
  return copies;
}

void Sandbox::save(const std::string& name) {
  const Store store{options_.locations};
  failing_as("cannot save " + quote(name), [&] {
    Store::Draft draft{store, Shelf::kSaved, name};
    const auto likeness =
        backend_->blank_likeness(manifest_of(*backend_, options_), [&](const char* part) { return draft.make(part); });
    backend_->capture(likeness);
    draft.commit(likeness);
  });
}

}  // namespace thaw
