#include "sandbox/guest.h"

#include <sys/random.h>

#include "base/units.h"

namespace thaw {
namespace {

using namespace std::chrono_literals;

constexpr exec::User kUser{.uid = 1000, .gid = 1000};
constexpr std::string_view kHome = "/home/user";

// Less leaves no room for an interpreter beside the kernel.
constexpr std::uint64_t kMinMemory = 64 * kMiB;
constexpr auto kMaxTimeout = 24h * 365 * 50;

// For a boot, and for each step of an operation that is no command. Only a broken guest comes near it.
constexpr auto kPatience = 120s;

// A restore sets the TSC and kvmclock one after the other, which the clock watchdog would take for a fault.
constexpr std::string_view kKernelArguments = "console=ttyS0 quiet reboot=t panic=-1 tsc=nowatchdog";

std::uint32_t checked_cpus(std::uint32_t cpus) {
  if (cpus == 0 || cpus > monitor::kMaxCpus) throw BadInput{"--cpus: give a number from 1 to ", monitor::kMaxCpus};
  return cpus;
}

std::uint64_t checked_memory(std::uint64_t bytes) {
  if (bytes < kMinMemory || bytes > monitor::kMaxMemory) {
    throw BadInput{"--memory: give a size from ", format_size(kMinMemory), " to ", format_size(monitor::kMaxMemory)};
  }
  return round_up(bytes, monitor::kMemoryStep);
}

std::vector<Argument> with_devices(const GuestSpec& spec, std::vector<Argument> arguments) {
  arguments.push_back({"--kvm=", spec.kvm.get()});
  arguments.push_back({"--ro-disk=", spec.image.file.get()});
  return arguments;
}

std::vector<Argument> boot_arguments(const GuestSpec& spec) {
  return with_devices(spec, {{"--kernel=", spec.kernel.file.get()},
                             {"--initrd=", spec.initrd.file.get()},
                             {concat("--cmdline=", kKernelArguments)},
                             {concat("--cpus=", spec.cpus)},
                             {concat("--memory=", format_size(spec.memory_bytes))}});
}

std::vector<Argument> restore_arguments(const GuestSpec& spec, const SnapshotFiles& snapshot) {
  auto arguments = with_devices(spec, {{"--state=", snapshot.state.get()}, {"--memory-file=", snapshot.memory.get()}});
  if (snapshot.working_set) arguments.push_back({"--working-set=", snapshot.working_set.get()});
  return arguments;
}

std::string without_nul(std::string text, std::string_view what) {
  if (text.find('\0') != std::string::npos) throw BadInput{what, " cannot hold a NUL character"};
  return text;
}

std::string absolute(const std::string& path) {
  return without_nul(path, "a path").starts_with('/') ? path : concat(kHome, '/', path);
}

exec::Exec request_for(const Command& command) {
  if (command.argv.empty()) throw BadInput{"a command needs at least a program's name"};
  if (command.timeout <= 0ms || command.timeout > kMaxTimeout)
    throw BadInput{"--timeout: give a time from 1ms to 50 years"};
  exec::Exec request{.workdir = absolute(command.workdir),
                     .user = kUser,
                     .timeout_ms = static_cast<std::uint64_t>(command.timeout.count()),
                     .has_input = command.has_input};
  for (const auto& word : command.argv) request.argv.push_back(without_nul(word, "an argument"));

  auto env = command.env;
  env.try_emplace("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
  env.try_emplace("HOME", kHome);
  env.try_emplace("USER", "user");
  env.try_emplace("LANG", "C.UTF-8");
  for (const auto& [name, value] : env) {
    if (name.empty() || name.find('=') != std::string::npos) throw BadInput{"--env: ", quote(name), " is no name"};
    request.env.push_back(without_nul(concat(name, '=', value), "a variable"));
  }
  return request;
}

}  // namespace

// In this order, a mistake in the request is named even on a host that cannot run it.
GuestSpec::GuestSpec(const SandboxOptions& options)
    : cpus{checked_cpus(options.cpus)},
      memory_bytes{checked_memory(options.memory_bytes)},
      installation{options.locations},
      image{installation.image(options.image)},
      kernel{installation.kernel()},
      initrd{installation.initrd()},
      monitor{installation.monitor()},
      kvm{open_kvm(cpu)} {}

Guest::Guest(const GuestSpec& spec, Clock::time_point requested) : monitor_{spec.monitor, boot_arguments(spec)} {
  const auto hello = std::make_shared<OperationState>();
  hello->request = exec::Type::kHello;
  hello->deadline = Clock::now() + kPatience;
  session_ = open_session(hello);
  {
    auto held = session_->lock();
    hello->changed.wait(held, [&] { return hello->outcome.has_value(); });
  }
  if (const auto outcome = hello->outcome.value_or(Outcome{}); outcome.status != Status::kExited) {
    throw std::runtime_error{concat("the guest did not boot: ", describe_failure(outcome), "; try thaw doctor")};
  }
  wake();
  start_up_ = Clock::now() - requested;
}

Guest::Guest(const GuestSpec& spec, const SnapshotFiles& snapshot, Clock::time_point requested)
    : monitor_{spec.monitor, restore_arguments(spec, snapshot)}, session_{open_session(nullptr)} {
  wake();
  start_up_ = Clock::now() - requested;
}

std::shared_ptr<Session> Guest::open_session(std::shared_ptr<OperationState> hello) {
  return std::make_shared<Session>(Session::Peer{.socket = monitor_.channel(),
                                                 .kill = [this] { monitor_.kill(); },
                                                 .last_words = [this] { return monitor_.last_words(); }},
                                   std::move(hello));
}

// Frames are handled in order, so this comes before any command.
void Guest::wake() {
  exec::Wake request;
  check(::getentropy(request.seed.data(), request.seed.size()), "getting entropy");
  request.unix_ns = std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  session_->send(exec::pack(0, request));
}

Process Guest::start(const Command& command) {
  const auto request = request_for(command);
  const auto requested = Clock::now() - (used_.exchange(true) ? Clock::duration{} : start_up_);
  auto operation = std::make_unique<Operation>(session_, request, command.timeout, requested);
  if (!command.has_input) operation->refuse_input();
  return Process{std::move(operation)};
}

void Guest::write_file(const std::string& path, std::string_view contents, std::uint32_t mode) {
  Operation operation{session_, exec::WriteFile{.path = absolute(path), .user = kUser, .mode = mode}, kPatience};
  operation.write(contents);
  operation.close_input();
  operation.finish(concat("cannot write ", quote(path), " in the sandbox"));
}

void Guest::snapshot(const SnapshotFiles& files) {
  Operation{session_, exec::Sync{}, kPatience}.finish("preparing a snapshot");
  monitor_.snapshot(files.state.get(), files.memory.get());
}

}  // namespace thaw
