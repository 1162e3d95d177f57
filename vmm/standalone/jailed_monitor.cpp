#include "vmm/standalone/jailed_monitor.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <filesystem>
#include <limits>
#include <thread>

#include "base/io.h"
#include "base/socket.h"
#include "vmm/dialer.h"
#include "vmm/files.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

std::vector<Argument> arguments_for(const MonitorOptions& options, const MonitorFiles& files) {
  std::vector<Argument> arguments{{"--ends-with-parent"}};
  for (const auto& setting : options.settings) arguments.push_back({setting});
  const auto give = [&](std::string_view option, const UniqueFd& file) {
    if (file) arguments.push_back({concat(option, "=fd:"), file.get()});
  };
  give("--kernel", files.kernel);
  give("--initrd", files.initrd);
  give("--scratch-image", files.scratch_image);
  give("--state", files.state);
  give("--memory-file", files.memory);
  give("--changes", files.changes);
  give("--working-set", files.working_set);
  for (const auto& disk : files.disks) give(option_for(disk.kind), disk.file);
  for (const auto& file : files.spare_files) give("--spare-file", file);
  give(concat("--channel=", options.channel_port), files.channel);
  give("--console-socket", files.console);
  give("--dialer", files.dialer);
  return arguments;
}

// An owner may hand over descriptors that allow more than the monitor needs.
void forbid_writing(MonitorFiles& files) {
  std::vector read_only{&files.kernel, &files.initrd,  &files.scratch_image, &files.state,
                        &files.memory, &files.changes, &files.working_set};
  for (auto& [file, kind] : files.disks) {
    if (kind == DiskKind::kReadOnly) read_only.push_back(&file);
  }
  for (auto& file : files.spare_files) read_only.push_back(&file);
  for (auto* file : read_only) {
    if (*file && (::fcntl(file->get(), F_GETFL) & O_ACCMODE) != O_RDONLY) *file = reopen_read_only(file->get());
  }
}

// The monitor waits for each answer under its devices' lock, so no request of ours may be in the way.
UniqueFd start_dialer(const std::string& path) {
  SocketPair pair{SOCK_SEQPACKET};
  std::thread{[socket = std::move(pair.ours), path] {
    try {
      answer_dials(socket.get(), path);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it has broken the rules, and gets no more.
    }
  }}.detach();
  return std::move(pair.theirs);
}

}  // namespace

JailedMonitor::JailedMonitor(const MonitorOptions& options, UniqueFd control) {
  MonitorFiles files{options};
  forbid_writing(files);
  if (!options.vsock.empty()) files.dialer = start_dialer(options.vsock);
  if (options.console) {
    SocketPair pair{SOCK_STREAM};
    files.console = std::move(pair.theirs);
    terminal_.emplace(std::move(pair.ours), options.control.empty());
  }
  auto arguments = arguments_for(options, files);
  arguments.push_back({"--control=fd:", control.get()});
  // By its path, it is opened only after the CPU has been checked.
  const auto kvm = options.kvm.starts_with("fd:") ? open_named("--kvm", options.kvm, O_RDWR) : UniqueFd{};
  arguments.push_back({kvm ? "--kvm=fd:" : "--kvm=" + options.kvm, kvm.get()});

  // A snapshot's state is not read outside the jail, so its CPUs and its scratch disk count as the most there can be.
  const auto guest_bytes = files.memory ? file_size(files.memory.get()) : options.memory_bytes;
  auto bounds = jail::bounds_for(
      files.memory ? static_cast<std::uint32_t>(options.most_cpus.value_or(monitor::kMaxCpus)) : options.cpus,
      guest_bytes);
  if (jail::lies_in_memory(files.memory.get())) bounds.memory_bytes += guest_bytes;
  snapshot_bytes_ = guest_bytes;
  for (const auto& [file, kind] : files.disks) {
    if (kind == DiskKind::kReadOnly) continue;
    const auto& sized = kind == DiskKind::kScratch ? files.scratch_image : file;
    const auto bytes = sized ? file_size(sized.get()) : options.most_scratch_bytes.value_or(StoredBlocks::kMaxBytes);
    if (jail::lies_in_memory(file.get())) bounds.memory_bytes += bytes;
    if (kind == DiskKind::kScratch) snapshot_bytes_ += bytes;
  }
  // Nor do we see how many snapshots another owner has it write to memory, so only its address space bounds it then.
  if (!options.control.empty()) bounds.memory_bytes = std::numeric_limits<std::int64_t>::max();
  jailed_.emplace(std::filesystem::read_symlink("/proc/self/exe"), arguments, bounds);
}

void JailedMonitor::make_room_in(int file) {
  if (jailed_ && jail::lies_in_memory(file)) jailed_->make_room_for_files(snapshot_bytes_);
}

}  // namespace thaw
