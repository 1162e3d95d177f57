#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "thaw/process.h"

// Bad arguments and the host's failures throw std::runtime_error, whose text is one line with the cause.
// Whatever becomes of a command is a value. The library never exits, prints, or installs a signal handler.
namespace thaw {

struct Locations {
  // Holds bin/thaw-vmm and share/thaw. By default $THAW_PREFIX, or else the folder above the running program's.
  std::string prefix;
  // Holds all state. By default $THAW_HOME, or else `thaw` in the XDG data folder.
  std::string home;
};

// The techniques behind a fast start, each of which can be switched off to measure its worth.
struct Tuning {
  // What a restore maps before the guest runs: nothing, the template's working set, or all of the template.
  enum class Memory { kLazy, kPrefetched, kEager };
  Memory memory = Memory::kPrefetched;
  // Names from `thaw-vmm --help`.
  std::vector<std::string> without;
};

struct SandboxOptions {
  std::string image = "default";
  std::uint64_t memory_bytes = 512 << 20;
  std::uint32_t cpus = 1;
  bool cold = false;  // Boots instead of restoring.
  Locations locations;
  Tuning tuning;
  // Told of each step that takes long, such as building a template.
  std::function<void(std::string_view)> progress;
};

class Guest;

// A fresh virtual machine, restored from a template that is built on first use. Any thread may use it.
// The machine ends with this object, or with this process.
class Sandbox {
 public:
  explicit Sandbox(const SandboxOptions& options = {});
  Sandbox(Sandbox&&) noexcept;
  Sandbox& operator=(Sandbox&&) noexcept;
  ~Sandbox();

  // Commands run concurrently, as `user`.
  Process start(const Command& command);
  Result run(Command command, std::string_view input = {});

  // A relative path starts at /home/user. Missing folders are made.
  void write_file(const std::string& path, std::string_view contents, std::uint32_t mode = 0644);

  // The phases of its restore or boot.
  const std::vector<Phase>& phases() const;

 private:
  std::unique_ptr<Guest> guest_;
};

}  // namespace thaw
