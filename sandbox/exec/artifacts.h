#pragma once

#include <atomic>

#include "sandbox/exec/copy.h"
#include "sandbox/exec/guest_files.h"

namespace thaw {

struct ArtifactRules {
  static constexpr std::size_t kMaxCount = 10'000, kMaxOutputs = 1'000'000;

  std::uint64_t each_bytes = 0, all_bytes = 0;
  bool limits_outputs = false;     // Whether `each_bytes` is the caller's own, and so holds for `out` too.
  std::uint64_t inline_bytes = 0;  // Unless zero, they are read into the outcome.
  std::optional<Destination> out;
  const std::atomic<bool>* is_stopped = nullptr;  // Ends that reading.
};

// Lists in `outcome` what has changed in the working folder, and copies it out.
void collect_artifacts(const GuestFiles& guest, std::int64_t since_ns, const ArtifactRules& rules, Outcome& outcome);

// By the name's extension.
std::string_view mime_type(std::string_view path);

}  // namespace thaw
