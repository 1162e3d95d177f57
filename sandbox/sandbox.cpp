#include "thaw/sandbox.h"

#include <csignal>

#include "sandbox/quiet_thread.h"
#include "sandbox/template_cache.h"

namespace thaw {

Sandbox::Sandbox(const SandboxOptions& options) {
  const auto requested = Clock::now();
  const GuestSpec spec{options};
  guest_ = options.cold ? std::make_unique<Guest>(spec, requested) : clone_template(spec, requested, options.progress);
}

Sandbox::Sandbox(Sandbox&&) noexcept = default;
Sandbox& Sandbox::operator=(Sandbox&&) noexcept = default;
Sandbox::~Sandbox() = default;

const std::vector<Phase>& Sandbox::phases() const { return guest_->phases(); }

Process Sandbox::start(const Command& command) { return guest_->init().start(command); }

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

void Sandbox::write_file(const std::string& path, std::string_view contents, std::uint32_t mode) {
  guest_->init().write_file(path, contents, mode);
}

}  // namespace thaw
