#include <fcntl.h>
#include <malloc.h>

#include <csignal>
#include <cstdio>
#include <memory>

#include "base/kvm_host.h"
#include "base/socket.h"
#include "base/timeline.h"
#include "vmm/console.h"
#include "vmm/control.h"
#include "vmm/options.h"
#include "vmm/standalone.h"

namespace thaw {
namespace {

constexpr int kFailed = 125;

struct Owner {
  std::int64_t entered_ns = monotonic_ns();
  UniqueFd control;  // If it is a program.
};

UniqueFd open_if_named(std::string_view option, const std::string& name) {
  return name.empty() ? UniqueFd{} : open_named(option, name, O_RDONLY);
}

UniqueFd open_disk(const MonitorOptions::Disk& disk) {
  if (disk.kind == DiskKind::kReadOnly) return open_named("--ro-disk", disk.file, O_RDONLY);
  return open_named(disk.kind == DiskKind::kScratch ? "--scratch" : "--disk", disk.file, O_RDWR);
}

Attachments attach(const MonitorOptions& options, StoredBlocks scratch_blocks) {
  Attachments attachments{.scratch_blocks = std::move(scratch_blocks)};
  for (const auto& disk : options.disks) attachments.disks.push_back({.file = open_disk(disk), .kind = disk.kind});
  attachments.vsock.channel = open_if_named("--channel", options.channel);
  attachments.vsock.channel_port = options.channel_port;
  if (!options.vsock.empty()) {
    attachments.vsock.dial = [path = options.vsock](std::uint32_t port) {
      return connect_unix(concat(path, '_', port));
    };
  }
  if (options.console) attachments.console = ConsoleOutput{};
  return attachments;
}

UniqueFd open_kvm_named(const std::string& name) {
  if (name.starts_with("fd:")) return open_named("--kvm", name, O_RDWR);
  return name.empty() ? open_kvm(HostCpu{}) : open_kvm(HostCpu{}, name);
}

[[noreturn]] void run_to_the_end(Machine& machine, const MonitorOptions& options, const Owner& owner) {
  int code = 0;
  if (owner.control) {
    run_controlled(machine, owner.control.get(), owner.entered_ns);
  } else {
    code = run_standalone(machine, options);
  }
  // No destructor waits for a vCPU, which a hostile guest could keep busy in a device.
  ::_exit(code);
}

// Files are checked before KVM is, so that a mistake in them is named on any host.
[[noreturn]] void boot(const MonitorOptions& options, const Owner& owner) {
  check_shape(options.cpus, options.memory_bytes);
  BootSource source{.kernel = open_named("--kernel", options.kernel, O_RDONLY),
                    .initrd = open_if_named("--initrd", options.initrd),
                    .command_line = options.command_line};
  auto image = open_if_named("--scratch-image", options.scratch_image);
  auto attachments = attach(options, image ? StoredBlocks::of_image(std::move(image)) : StoredBlocks{});
  const Kvm kvm{open_kvm_named(options.kvm)};
  Machine machine{kvm,          std::move(attachments), std::move(source),
                  options.cpus, options.memory_bytes,   options.techniques};
  run_to_the_end(machine, options, owner);
}

[[noreturn]] void restore(const MonitorOptions& options, const Owner& owner) {
  const auto state = read_state(open_named("--restore", options.state, O_RDONLY).get());
  auto memory = open_named("--restore", options.memory_file, O_RDONLY);
  auto changes = open_if_named("--changes", options.changes);
  check_changes(state, changes.get());
  WorkingSet pages;
  if (const auto file = open_if_named("--working-set", options.working_set)) pages = read_working_set(file.get());
  auto attachments = attach(options, saved_scratch_blocks(state, changes.get()));
  const Kvm kvm{open_kvm_named(options.kvm)};
  Machine machine{kvm, std::move(attachments), state, {memory.get(), changes.get()}, pages, options.techniques};
  memory.reset();
  changes.reset();
  run_to_the_end(machine, options, owner);
}

}  // namespace
}  // namespace thaw

int main(int argc, char** argv) {
  using namespace thaw;
  Owner owner;
  try {
    // Our threads allocate little, and an arena would cost each of them faults at its start.
    ::mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): there is one thread yet.
    fill_standard_streams();
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    const auto options = parse_monitor_options({argv, static_cast<std::size_t>(argc)});
    if (options.help) {
      write_all(STDOUT_FILENO, kMonitorUsage);
      return 0;
    }
    owner.control = open_if_named("--control", options.control);
    grow_descriptor_table(Vsock::kMaxConnections + 128);
    options.kernel.empty() ? restore(options, owner) : boot(options, owner);
  } catch (const std::exception& error) {
    try {
      if (owner.control && report_failure(owner.control.get(), error)) return kFailed;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is no socket, so standard error has to do.
    }
    std::fprintf(stderr, "thaw-vmm: %s\n", error.what());
  }
  return kFailed;
}
