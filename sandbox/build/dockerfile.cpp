#include "sandbox/build/dockerfile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/json.h"

namespace thaw::images {
namespace {

using Kind = Instruction::Kind;

constexpr auto kNames = std::to_array<std::string_view>({"from", "run", "copy", "env", "arg", "workdir", "user"});

std::string_view take_word(std::string_view& text) {
  const auto word = text.substr(0, text.find_first_of(kBlanks));
  text = trimmed(text.substr(word.size()));
  return word;
}

std::string_view take_line(std::string_view& text) {
  const auto line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, text.size()));
  return line;
}

std::string_view advice_for(const std::string& name) {
  if (name == "cmd" || name == "entrypoint") return "give the command to thaw run, or a server's to `warm_up`";
  if (name == "expose") return "`publish` opens a port";
  if (name == "add") return "use COPY, or RUN with curl or tar";
  return "a build runs FROM, RUN, COPY, ENV, ARG, WORKDIR and USER";
}

bool takes_flag(Kind kind, std::string_view flag) {
  return kind == Kind::kCopy ? flag == "chown" || flag == "chmod" || flag == "link"
                             : kind == Kind::kFrom && flag == "platform";
}

// `<<` followed by a word, outside quotes and arithmetic.
bool has_here_document(std::string_view text) {
  char quotes = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (quotes == 0 && text.substr(at).starts_with("<<") && (at == 0 || text[at - 1] == ' ')) {
      const auto next = text.substr(at + 2, 1);
      if (!next.empty() && next.find_first_of("< 0123456789$") == std::string_view::npos) return true;
    }
    if (text[at] == '\'' || text[at] == '"') quotes = quotes == 0 ? text[at] : quotes == text[at] ? '\0' : quotes;
  }
  return false;
}

Instruction parse_instruction(std::string_view text, std::string place) {
  Instruction instruction{.place = std::move(place), .text = std::string{text}};
  const auto refusal = [&](const auto&... parts) { return RequestError{instruction.place, ": ", concat(parts...)}; };
  const auto name = printable(take_word(text));
  const auto* known = std::ranges::find(kNames, lower_case(name));
  if (known == kNames.end()) throw refusal(name, " is not supported; ", advice_for(lower_case(name)));
  instruction.kind = static_cast<Kind>(known - kNames.begin());
  while (text.starts_with("--")) {
    const auto word = take_word(text).substr(2), flag = word.substr(0, word.find('='));
    if (!takes_flag(instruction.kind, flag)) throw refusal(name, " --", printable(flag), " is not supported");
    instruction.flags[std::string{flag}] = word.substr(std::min(flag.size() + 1, word.size()));
  }
  if (text.empty()) throw refusal(name, " needs an argument");
  if ((instruction.kind == Kind::kRun || instruction.kind == Kind::kCopy) && has_here_document(text)) {
    throw refusal(name, " with a here-document is not supported; COPY a script, and RUN that");
  }
  instruction.rest = text;
  return instruction;
}

void check_order(const std::vector<Instruction>& instructions, std::string_view file_name) {
  bool has_base = false;
  for (const auto& [kind, place, text, flags, rest] : instructions) {
    if (kind == Kind::kFrom && has_base)
      throw RequestError{place, ": a second FROM is not supported; build each stage apart"};
    has_base = has_base || kind == Kind::kFrom;
    if (!has_base && kind != Kind::kArg) throw RequestError{place, ": only ARG may come before FROM"};
  }
  if (!has_base) throw RequestError{printable(file_name), " has no FROM; start it with one, as in FROM default"};
}

constexpr std::string_view kNameLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
constexpr unsigned kMaxDepth = 16;
constexpr std::size_t kMaxBytes = 1 << 20;

class Expander {
 public:
  Expander(std::string_view text, const Variables& variables) : rest_{text}, variables_{variables} {}

  // Up to one of `ends` that stands outside quotes.
  std::string word(std::string_view ends) {
    std::string text;
    while (!rest_.empty() && ends.find(rest_.front()) == std::string_view::npos) {
      const char next = take();
      if (next == '\'' || next == '"') {
        text += quoted(next);
      } else {
        text += next == '$' ? variable() : std::string(1, next == '\\' && !rest_.empty() ? take() : next);
      }
      if (text.size() > kMaxBytes) throw RequestError{"a word expands to more than 1M"};
    }
    return text;
  }

  // Returns false at the end.
  bool skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t"), rest_.size()));
    return !rest_.empty();
  }

 private:
  char take() {
    if (rest_.empty()) throw RequestError{"a quote or a brace is not closed"};
    const char next = rest_.front();
    rest_.remove_prefix(1);
    return next;
  }

  bool skip(char wanted) { return rest_.starts_with(wanted) && take() == wanted; }

  std::string quoted(char mark) {
    std::string text;
    for (char next = take(); next != mark; next = take()) {
      if (mark == '"' && next == '$') {
        text += variable();
      } else {
        text += mark == '"' && next == '\\' && rest_.find_first_of("\"$\\") == 0 ? take() : next;
      }
    }
    return text;
  }

  std::string variable() {
    const bool has_braces = skip('{');
    const std::string name{rest_.substr(0, rest_.find_first_not_of(kNameLetters))};
    rest_.remove_prefix(name.size());
    const auto found = variables_.find(name);
    auto value = found == variables_.end() ? "" : found->second;
    if (!has_braces) return name.empty() ? "$" : value;
    if (skip('}')) return value;
    const bool is_set = skip(':') ? !value.empty() : found != variables_.end();
    const char operation = take();
    if ((operation != '-' && operation != '+') || ++depth_ > kMaxDepth) {
      throw RequestError{"this use of ${", name, "} is not supported; only :- and :+ are"};
    }
    auto other = word("}");
    take();
    --depth_;
    if (operation == '-') return is_set ? value : other;
    return is_set ? other : "";
  }

  std::string_view rest_;
  const Variables& variables_;
  unsigned depth_ = 0;
};

}  // namespace

std::vector<Instruction> parse_dockerfile(std::string_view text, std::string_view file_name) {
  text = without_byte_order_mark(text);
  if (text.find('\0') != std::string_view::npos)
    throw RequestError{printable(file_name), " is not text; save it as UTF-8"};
  std::vector<Instruction> instructions;
  std::string joined, place;
  for (unsigned number = 1; !text.empty(); ++number) {
    const auto line = take_line(text), bare = trimmed(line);
    if (joined.empty()) place = concat(printable(file_name), ':', number);
    if (instructions.empty() && bare.starts_with('#') && bare.ends_with('`') &&
        lower_case(bare).find("escape") < bare.find('=')) {
      throw RequestError{place, ": the escape directive is not supported; continue lines with a backslash"};
    }
    if (bare.empty() || bare.starts_with('#')) continue;
    if (!is_utf8(line)) throw RequestError{place, ": this is not UTF-8; save the file as that"};
    joined += bare.ends_with('\\') ? line.substr(0, line.rfind('\\')) : line;
    if (!bare.ends_with('\\')) instructions.push_back(parse_instruction(trimmed(std::exchange(joined, {})), place));
  }
  if (!trimmed(joined).empty()) instructions.push_back(parse_instruction(trimmed(joined), place));
  check_order(instructions, file_name);
  return instructions;
}

std::vector<std::string> expand_words(std::string_view text, const Variables& variables) {
  std::vector<std::string> words;
  for (Expander expander{text, variables}; expander.skip_blanks();) words.push_back(expander.word(" \t"));
  return words;
}

std::string expand_whole(std::string_view text, const Variables& variables) {
  return Expander{text, variables}.word("");
}

std::optional<std::vector<std::string>> json_words(std::string_view text) {
  const auto json = text.starts_with('[') && !is_nested_deeper(text, 1) ? Json::parse(text, nullptr, false) : Json{};
  if (!json.is_array() || !std::ranges::all_of(json, &Json::is_string)) return std::nullopt;
  return json.get<std::vector<std::string>>();
}

}  // namespace thaw::images
