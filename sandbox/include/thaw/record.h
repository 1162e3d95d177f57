#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/sandbox.h"

// Running again what `RunOptions::record` kept.
namespace thaw {

// A record holds this much of the input files, and as much of standard input. Of the rest it keeps digests.
constexpr std::uint64_t kMaxEmbeddedBytes = 16 << 20;

// A record may be a stranger's, so nothing of the host reaches the guest unless it is given here.
struct ReplayOptions {
  Variables secrets;               // A value for each that the record names.
  std::vector<std::string> files;  // The inputs that it does not hold, in any order. Their digests must match.
  int input_fd = -1;               // A file with its standard input, if it does not hold that. Likewise.
  Locations locations;
  std::function<void(std::string_view)> progress;
  bool require_jail = false;
  std::vector<Mount> mounts;       // One for each that the record names. It does not hold their contents.
  std::optional<Network> network;  // If the run had one.
};

struct Difference {
  std::string field;               // As the JSON result names it. A stream's has the first line that differs.
  std::string recorded, replayed;  // Each is short, and safe to show on a terminal.
};

struct Replay {
  Result result;
  std::vector<Difference> differences;
  std::vector<std::string> not_compared;  // The fields whose whole contents the record, or this run, has no digest of.

  // One line, without its end.
  std::string json() const;
};

// Throws for a file that is damaged or of a newer version, and for a secret or an input that is not given.
Replay replay(const std::string& record, const ReplayOptions& options = {});

}  // namespace thaw
