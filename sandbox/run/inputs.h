#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "thaw/request.h"

namespace thaw {

// What one input file or folder held when a run began.
struct Input {
  struct Entry {
    enum class Kind { kFile, kFolder, kLink };
    Kind kind = Kind::kFile;
    std::string path;  // Empty for the input itself, and else starts with a slash.
    std::uint32_t mode = 0;
    std::string data;  // A file's contents, or a link's target.
  };

  std::string host_path;  // Absolute. Empty if the contents were given.
  std::string name;       // What it is called if it goes inside a folder: "." if only its contents do.
  std::string guest_path;
  std::string digest;                         // Of its entries, wherever it is and whatever its name.
  std::string times;                          // A digest of their times, which only the cache heeds.
  std::optional<std::vector<Entry>> entries;  // If they were kept.
};

// Reads each in pieces. Keeps the entries of those that fit in `keep_bytes` together and hold no secret, and of those
// whose contents were given.
std::vector<Input> examine_inputs(const std::vector<InputFile>& files, const Variables& secrets,
                                  std::uint64_t keep_bytes = 0);

// Puts an input where `copy_inputs` put it: from its entries, or else from `host_path`.
void restore_input(Sandbox& sandbox, const Input& input);

}  // namespace thaw
