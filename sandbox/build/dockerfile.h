#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/command.h"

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

// An instruction's arguments, with quotes, backslashes and variables: $NAME, ${NAME}, ${NAME:-TEXT} and ${NAME:+TEXT}.
// A variable's value is never split. Each function throws RequestError.

std::vector<std::string> expand_words(std::string_view text, const Variables& variables);
std::string expand_whole(std::string_view text, const Variables& variables);

// None unless it is a JSON list of strings.
std::optional<std::vector<std::string>> json_words(std::string_view text);

}  // namespace thaw::images
