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

struct FirstLine {
  std::optional<Language> language;
  std::vector<std::string> options;
};

// Looks past `env` and its own options, and past the interpreter's folder and version.
FirstLine read_first_line(std::string_view source) {
  constexpr std::string_view kBlanks = " \t\r";
  FirstLine found;
  if (!source.starts_with("#!")) return found;
  for (auto line = source.substr(0, source.find('\n')).substr(2); !line.empty();) {
    auto word = line.substr(0, line.find_first_of(kBlanks));
    line.remove_prefix(std::min(word.size() + 1, line.size()));
    if (found.language && !word.empty()) found.options.emplace_back(word);
    if (found.language || word.empty() || word.starts_with('-') || word.find('=') != std::string_view::npos) continue;
    word.remove_prefix(word.rfind('/') + 1);
    if (word == "env") continue;
    found.language = look_up(kInterpreters, word.substr(0, word.find_last_not_of("0123456789.") + 1));
    if (!found.language) break;
  }
  return found;
}

// Into a pipe Python would hold its output back, and lose it when it is killed.
std::vector<std::string> interpreter(Language language) {
  if (language == Language::kPython) return {"python3", "-u"};
  return {language == Language::kBash ? "bash" : "node"};
}

}  // namespace

std::optional<Language> parse_language(std::string_view name) { return look_up(kNames, name); }

std::optional<Language> detect_language(std::string_view file_name, std::string_view source) {
  const auto extension = file_name.substr(std::min(file_name.rfind('.'), file_name.size()));
  if (const auto language = look_up(kExtensions, extension)) return language;
  if (!source.starts_with("#!")) return Language::kPython;
  return read_first_line(source).language;
}

// Code that starts with a dash must not be taken for an option.
std::vector<std::string> argv_for_code(Language language, const std::string& code) {
  auto argv = interpreter(language);
  if (language == Language::kPython) argv.insert(argv.end(), {"-c", code});
  if (language == Language::kBash) argv.insert(argv.end(), {"-c", "--", code});
  if (language == Language::kJavaScript)
    argv.insert(argv.end(), {"-e", code.empty() || code.starts_with('-') ? ' ' + code : code});
  return argv;
}

std::vector<std::string> argv_for_file(std::optional<Language> language, const std::string& name,
                                       std::string_view source) {
  if (!language) return {"./" + name};
  auto argv = interpreter(*language);
  if (const auto line = read_first_line(source); line.language == language) {
    argv.insert(argv.end(), line.options.begin(), line.options.end());
  }
  // Node.js has a subcommand called `inspect`.
  const bool ambiguous = name.starts_with('-') || name.starts_with('+') || *language == Language::kJavaScript;
  argv.push_back(ambiguous ? "./" + name : name);
  return argv;
}

}  // namespace thaw
