#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace thaw {

// Follows the brackets and strings of JSON, without judging it.
class Nesting {
 public:
  void step(char next) {
    if (in_string_) {
      in_string_ = escaped_ || next != '"';
      escaped_ = !escaped_ && next == '\\';
    } else if (next == '"') {
      in_string_ = true;
    } else if (next == '{' || next == '[') {
      ++depth_;
    } else if ((next == '}' || next == ']') && depth_ > 0) {
      --depth_;
    } else if (next == ':') {
      ++members_;
    }
  }

  std::size_t depth() const { return depth_; }
  std::size_t members() const { return members_; }  // Of all objects so far.
  bool at_top() const { return depth_ == 0 && !in_string_; }

 private:
  std::size_t depth_ = 0, members_ = 0;
  bool in_string_ = false, escaped_ = false;
};

using Json = nlohmann::ordered_json;

// One line. Bytes that are not UTF-8 become U+FFFD.
inline std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// For a file that people read.
inline std::string dump_indented(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

// Without the library's own code for the error, and without the text that it quotes, which may be a secret.
inline std::string reason_of(const Json::exception& error) {
  std::string_view text = error.what();
  text = text.substr(0, text.find("; last read"));
  for (const std::string_view end : {"] ", " - "}) {
    if (const auto at = text.find(end); at != std::string_view::npos) text.remove_prefix(at + end.size());
  }
  return printable(text);
}

// Copying and printing a value recurse. The parser's own callback could tell too, but takes quadratic time.
inline bool is_nested_deeper(std::string_view text, std::size_t limit) {
  Nesting nesting;
  for (const char next : text) {
    nesting.step(next);
    if (nesting.depth() > limit) return true;
  }
  return false;
}

// Throws RequestError.
inline Json parse_json(std::string_view text) {
  constexpr std::size_t kMaxDepth = 64;
  if (is_nested_deeper(text, kMaxDepth)) throw RequestError{"the JSON is nested more than ", kMaxDepth, " deep"};
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    throw RequestError{"not valid JSON at byte ", error.byte, ": ", reason_of(error)};
  } catch (const Json::exception& error) {
    throw RequestError{"not valid JSON: ", reason_of(error)};
  }
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

template <typename T>
std::optional<T> unless_null(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional{value.get<T>()};
}

}  // namespace thaw
