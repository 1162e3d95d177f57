// clang-format off: the kernel's header needs the C library's first.
#include <sys/socket.h>
#include <linux/vm_sockets.h>
// clang-format on
#include <fcntl.h>
#include <poll.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/io.h"
#include "base/quiet_thread.h"
#include "base/units.h"
#include "bench/peer.h"

namespace thaw::bench {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// QEMU's vsock is the host kernel's, so every guest dials one listener. This hands each call to whoever awaits it.
class Switchboard {
 public:
  Switchboard() : listener_{::socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0)} {
    if (!listener_ || ::access("/dev/vhost-vsock", R_OK | W_OK) < 0) {
      throw RequestError{"--qemu needs /dev/vhost-vsock: run `sudo modprobe vhost_vsock`, and join its group"};
    }
    sockaddr_vm address{.svm_family = AF_VSOCK, .svm_port = exec::kPort, .svm_cid = VMADDR_CID_ANY};
    check(::bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), "binding a vsock port");
    check(::listen(listener_.get(), SOMAXCONN), "listen");
    thread_ = start_quiet_thread([this] { answer_calls(); });
  }

  ~Switchboard() {
    closing_.raise();
    thread_.join();
  }

  // The guest's connection will come as a message on the returned socket.
  UniqueFd expect(std::uint32_t cid) {
    SocketPair pair{SOCK_SEQPACKET};
    const std::lock_guard held{mutex_};
    waiting_[cid] = std::move(pair.theirs);
    return std::move(pair.ours);
  }

 private:
  void answer_calls() {
    std::array waits{pollfd{listener_.get(), POLLIN, 0}, pollfd{closing_.fd(), POLLIN, 0}};
    while (::poll(waits.data(), waits.size(), -1) > 0 && waits[1].revents == 0) {
      sockaddr_vm peer{};
      socklen_t size = sizeof peer;
      const UniqueFd call{::accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC)};
      const std::lock_guard held{mutex_};
      if (const auto entry = waiting_.extract(peer.svm_cid))
        send_datagram(entry.mapped().get(), "call", std::array{call.get()});
    }
  }

  UniqueFd listener_;
  Event closing_;
  std::mutex mutex_;
  std::map<std::uint32_t, UniqueFd> waiting_;
  std::thread thread_;
};

class QemuInstance final : public PeerInstance {
 public:
  // Restores if it is given a state. `memory` is the file behind a guest that will be saved.
  QemuInstance(const std::string& program, std::vector<Argument> arguments, const UniqueFd& call, const UniqueFd& state,
               std::unique_ptr<WorkFolder> memory)
      : memory_{std::move(memory)} {
    arguments.insert(arguments.end(),
                     {{"-chardev"}, {"socket,id=qmp,fd=", qmp_.theirs.get()}, {"-mon"}, {"qmp,mode=control"}});
    spawn(program, std::move(arguments));
    qmp_.theirs.reset();
    if (state) {
      prepare_migration(state);
      end_phase("spawn");
      execute("migrate-incoming", {{"uri", "fd:state"}});
      await("/data/status", "completed");
      end_phase("load");
    }
    await_readable(call.get());
    end_phase(state ? "connect" : "boot");
    attach(std::move(receive_datagram(call.get()).value_or(Datagram{}).fds.at(0)));
  }

  // The memory is in its file already, so a migration that leaves it out saves the rest.
  void snapshot(const std::string& folder) override {
    prepare_migration(open_file(folder + "/state", O_WRONLY | O_CREAT));
    execute("migrate", {{"uri", "fd:state"}});
    await("/data/status", "completed");
    fs::rename(memory_->path() + "/memory", folder + "/memory");
  }

 private:
  void prepare_migration(const UniqueFd& state) {
    execute("qmp_capabilities", json::object());
    const auto on = [](const char* name) { return json{{"capability", name}, {"state", true}}; };
    execute("migrate-set-capabilities", {{"capabilities", {on("x-ignore-shared"), on("events")}}});
    execute("getfd", {{"fdname", "state"}}, std::array{state.get()});
  }

  void execute(const std::string& command, const json& arguments, std::span<const int> fds = {}) {
    send_datagram(qmp_.ours.get(), json{{"execute", command}, {"arguments", arguments}, {"id", command}}.dump(), fds);
    await("/id", command);
  }

  void await(const std::string& pointer, const std::string& wanted) {
    while (true) {
      const auto message = json::parse(read_line(qmp_.ours.get()));
      const auto text = [&](const std::string& at) { return message.value(json::json_pointer{at}, std::string{}); };
      if (message.contains("error") || text("/data/status") == "failed")
        throw std::runtime_error{"QEMU: " + message.dump()};
      if (text(pointer) == wanted) return;
    }
  }

  SocketPair qmp_{SOCK_STREAM};
  std::unique_ptr<WorkFolder> memory_;
};

std::string escaped(const std::string& value) {
  std::string text;
  for (const char letter : value) text.append(letter == ',' ? 2 : 1, letter);
  return text;
}

class Qemu final : public System {
 public:
  Qemu(std::string program, const SandboxOptions& options)
      : program_{std::move(program)},
        version_{version_of("--qemu", program_)},
        files_{options},
        firmware_{options.locations.home} {
    // Beside the snapshots, so that it is read from the same kind of storage.
    std::istringstream folders{run_program({program_, "-L", "help"}).out};
    for (std::string folder; std::getline(folders, folder);) {
      for (const char* name : {"qboot.rom", "pvh.bin", "kvmvapic.bin"}) {
        std::error_code missing;
        fs::copy_file(fs::path{folder} / name, fs::path{firmware_.path()} / name, missing);
      }
    }
  }

  std::string name() const override { return "qemu"; }
  std::string version() const override { return version_; }

  std::unique_ptr<Instance> boot(const SandboxOptions& options, Purpose purpose) override {
    if (purpose == Purpose::kRun) return start(options, "memory-backend-ram", {}, nullptr);
    auto memory = std::make_unique<WorkFolder>(options.locations.home);
    const auto backend = concat("memory-backend-file,share=on,mem-path=", escaped(memory->path()), "/memory");
    return start(options, backend, {}, std::move(memory));
  }

  std::unique_ptr<Instance> restore(const SandboxOptions& options) override {
    const auto folder = snapshot_folder(options);
    const auto backend = concat("memory-backend-file,share=off,mem-path=", escaped(folder), "/memory");
    return start(options, backend, open_file(folder + "/state", O_RDONLY), nullptr);
  }

 private:
  std::unique_ptr<Instance> start(const SandboxOptions& options, const std::string& backend, const UniqueFd& state,
                                  std::unique_ptr<WorkFolder> memory) {
    const auto cid = next_cid_++;
    std::vector<Argument> arguments{{"-nodefaults"}, {"-no-user-config"}, {"-no-reboot"}};
    const auto add = [&](const char* option, const auto&... value) {
      arguments.insert(arguments.end(), {{option}, {concat(value...)}});
    };
    add("-M", "microvm,acpi=off,pit=off,pic=off,rtc=off,isa-serial=off,memory-backend=ram");
    add("-accel", "kvm");
    add("-cpu", "host");
    add("-smp", options.cpus);
    add("-m", format_size(options.memory_bytes));
    add("-object", backend, ",id=ram,reserve=off,size=", options.memory_bytes);
    add("-display", "none");
    add("-L", firmware_.path());
    add("-bios", "qboot.rom");
    add("-global", "virtio-mmio.force-legacy=false");
    add("-drive", "id=image,if=none,format=raw,readonly=on,file=", escaped(files_.image.path));
    add("-device", "virtio-blk-device,drive=image");
    add("-device", "vhost-vsock-device,guest-cid=", cid);
    add("-kernel", files_.kernel.path);
    add("-initrd", files_.initrd.path);
    add("-append", kKernelArguments);
    if (state) add("-incoming", "defer");
    return std::make_unique<QemuInstance>(program_, std::move(arguments), switchboard_.expect(cid), state,
                                          std::move(memory));
  }

  std::string program_, version_;
  VmSpec files_;
  WorkFolder firmware_;
  Switchboard switchboard_;
  // Far from the low numbers that the host's other guests will have.
  std::atomic<std::uint32_t> next_cid_ = 0x7468'0000;
};

}  // namespace

std::unique_ptr<System> make_qemu(const std::string& program, const SandboxOptions& options) {
  return std::make_unique<Qemu>(program, options);
}

}  // namespace thaw::bench
