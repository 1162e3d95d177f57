#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace thaw::images {

struct Instruction {
  enum class Kind { kFrom, kRun, kCopy, kEnv, kArg, kWorkdir, kUser };

  Kind kind = Kind::kFrom;
  std::string place;                         // FILE:LINE, where it starts.
  std::string text;                          // All of it, on one line.
  std::map<std::string, std::string> flags;  // Without their dashes.
  std::string rest;                          // After those.
};

// It has one FROM, with only ARG before that. Throws RequestError, by name and line, for whatever we do not run.
std::vector<Instruction> parse_dockerfile(std::string_view text, std::string_view file_name);

}  // namespace thaw::images
