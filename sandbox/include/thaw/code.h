#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace thaw {

enum class Language { kPython, kBash, kJavaScript };

// "python", "bash" or "js". For any other name it throws, and the message begins with `option`.
Language parse_language(std::string_view option, std::string_view name);
std::string_view language_name(Language language);

// Source code as people save it: a byte-order mark and CRLF line ends are dealt with.
struct Code {
  std::string source;
  // By default from the file name's extension, then from a `#!` line, else Python. A file whose `#!` line names
  // another interpreter is run by that.
  std::optional<Language> language;
  // If it has one, the code is written to the working folder under this name. For a cell, the name only
  // tells the language.
  std::string file_name;
};

}  // namespace thaw
