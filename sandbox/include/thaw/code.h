#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// From source code to the command that runs it.
namespace thaw {

enum class Language { kPython, kBash, kJavaScript };

// "python", "bash" or "js".
std::optional<Language> parse_language(std::string_view name);

// By the file's extension, else by its `#!` line, else Python. None if that line names another interpreter.
std::optional<Language> detect_language(std::string_view file_name, std::string_view source);

std::vector<std::string> argv_for_code(Language language, const std::string& code);

// For a file in the working folder. The options of its `#!` line are kept. Without a language, it is run as a program.
std::vector<std::string> argv_for_file(std::optional<Language> language, const std::string& name,
                                       std::string_view source);

}  // namespace thaw
