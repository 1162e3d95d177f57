#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace thaw {

enum class Status { kExited, kSignaled, kTimeout, kOutOfMemory, kVmFailure };

// As in the JSON result: "exited", "signaled", and so on.
std::string_view status_name(Status status);

struct Metrics {
  double start_ms = 0;  // From the request to the command's fork. A sandbox's first command counts its restore too.
  double wall_ms = 0;   // From there to its end.
  double cpu_ms = 0;    // Of the command and all that it started.
  std::uint64_t max_memory_bytes = 0;
};

// A stretch of the way from a request to its result.
struct Phase {
  std::string name;
  std::chrono::steady_clock::time_point start, end;
};

// In the Trace Event format, which Perfetto opens.
std::string trace_json(const std::vector<Phase>& phases);

// How a command ended, mostly by the guest's own account.
struct Outcome {
  Status status = Status::kVmFailure;
  std::optional<int> exit_code;  // With kExited.
  std::optional<int> signal;     // If one ended it.
  std::string failure;           // Why, if the VM has ended.
  std::string console;           // The guest kernel's last lines then.
  Metrics metrics;
  std::vector<Phase> phases;  // From the request for this command on. Empty if the VM ended.

  // The exit code of `thaw run`: the command's own, 128 plus a signal, 124 for a timeout, or 125.
  int shell_code() const;
};

struct Captured {
  std::string data;
  bool truncated = false;
};

struct Result : Outcome {
  Captured out, err;

  // One line, without its end.
  std::string json() const;
};

}  // namespace thaw
