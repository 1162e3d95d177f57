#include "sandbox/build/words.h"

#include <algorithm>

#include "base/json.h"

namespace thaw::images {
namespace {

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
