#pragma once

#include <optional>

#include "base/draft.h"
#include "bench/system.h"

// What Firecracker's and QEMU's harnesses share. Nothing here sleeps: each wait is on a descriptor.
namespace thaw::bench {

struct WorkFolder : Draft {
  explicit WorkFolder(const std::string& parent) : Draft{parent + "/thaw-bench-"} {}
};

// Sockets need a short path, on a local file system.
constexpr const char* kSocketParent = "/dev/shm";

class PeerInstance : public Instance {
 public:
  // First, as with thaw, so that the guest does not live to see its connection close.
  ~PeerInstance() override {
    if (process_) process_->kill();
    detach();
  }

  InitClient& init() override { return *init_; }
  pid_t pid() override { return process_->pid(); }
  std::vector<Phase> phases() override { return phases_; }

 protected:
  PeerInstance() = default;

  void spawn(const std::string& program, std::vector<Argument> arguments);
  void end_phase(std::string name);

  bool has_ended() const;
  // Throws if the monitor ends first, or after two minutes.
  void await_readable(int fd) const;
  // Without its end.
  std::string read_line(int fd) const;

  // Takes a connection to the init, and wakes the guest without waiting for its greeting.
  void attach(UniqueFd socket, bool skip_first_line = false);
  void detach();

 private:
  Clock::time_point requested_ = Clock::now();
  std::vector<Phase> phases_;
  std::string program_;
  std::unique_ptr<ChildProcess> process_;
  UniqueFd socket_;
  std::shared_ptr<InitClient> init_;
};

// The first line that `program --version` prints. Throws RequestError, naming `option`.
std::string version_of(std::string_view option, const std::string& program);

struct Ran {
  std::string out;
  int status = 0;  // As `waitpid` gives it.
};

// With an empty standard input.
Ran run_program(const std::vector<std::string>& argv, const std::vector<std::string>& env = {});

}  // namespace thaw::bench
