#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/command.h"

// An instruction's arguments, with quotes, backslashes and variables: $NAME, ${NAME}, ${NAME:-TEXT} and ${NAME:+TEXT}.
// A variable's value is never split. Each function throws RequestError.
namespace thaw::images {

std::vector<std::string> expand_words(std::string_view text, const Variables& variables);
std::string expand_whole(std::string_view text, const Variables& variables);

// None unless it is a JSON list of strings.
std::optional<std::vector<std::string>> json_words(std::string_view text);

}  // namespace thaw::images
