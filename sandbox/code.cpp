#include "thaw/code.h"

#include <algorithm>
#include <array>
#include <utility>

namespace thaw {
namespace {

using Named = std::pair<std::string_view, Language>;

constexpr auto kNames =
    std::to_array<Named>({{"python", Language::kPython}, {"bash", Language::kBash}, {"js", Language::kJavaScript}});
constexpr auto kExtensions = std::to_array<Named>({{".py", Language::kPython},
                                                   {".sh", Language::kBash},
                                                   {".bash", Language::kBash},
                                                   {".js", Language::kJavaScript},
                                                   {".mjs", Language::kJavaScript},
                                                   {".cjs", Language::kJavaScript}});
constexpr auto kInterpreters = std::to_array<Named>({{"python", Language::kPython},
                                                     {"bash", Language::kBash},
                                                     {"sh", Language::kBash},
                                                     {"node", Language::kJavaScript},
                                                     {"nodejs", Language::kJavaScript}});

std::optional<Language> look_up(const auto& table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named::first);
  return found == table.end() ? std::nullopt : std::optional{found->second};
}

// The program's name without folder or version, looking past `env` and its options.
std::string_view interpreter_of(std::string_view line) {
  constexpr std::string_view kBlanks = " \t\r";
  while (true) {
    line.remove_prefix(std::min(line.find_first_not_of(kBlanks), line.size()));
    auto word = line.substr(0, line.find_first_of(kBlanks));
    line.remove_prefix(word.size());
    if (word.starts_with('-') || word.find('=') != std::string_view::npos) continue;
    word.remove_prefix(word.rfind('/') + 1);
    if (word != "env") return word.substr(0, word.find_last_not_of("0123456789.") + 1);
  }
}

std::string program_for(Language language) {
  if (language == Language::kPython) return "python3";
  return language == Language::kBash ? "bash" : "node";
}

}  // namespace

std::optional<Language> parse_language(std::string_view name) { return look_up(kNames, name); }

std::optional<Language> detect_language(std::string_view file_name, std::string_view source) {
  const auto extension = file_name.substr(std::min(file_name.rfind('.'), file_name.size()));
  if (const auto language = look_up(kExtensions, extension)) return language;
  if (!source.starts_with("#!")) return Language::kPython;
  return look_up(kInterpreters, interpreter_of(source.substr(0, source.find('\n')).substr(2)));
}

// Code that starts with a dash must not be taken for an option.
std::vector<std::string> argv_for_code(Language language, const std::string& code) {
  if (language == Language::kPython) return {program_for(language), "-c", code};
  if (language == Language::kBash) return {program_for(language), "-c", "--", code};
  return {program_for(language), "-e", code.empty() || code.starts_with('-') ? ' ' + code : code};
}

std::vector<std::string> argv_for_file(std::optional<Language> language, const std::string& name) {
  if (!language) return {"./" + name};
  // Node.js has a subcommand called `inspect`.
  const bool ambiguous = name.starts_with('-') || name.starts_with('+') || *language == Language::kJavaScript;
  return {program_for(*language), ambiguous ? "./" + name : name};
}

}  // namespace thaw
