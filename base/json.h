#pragma once

#include <cstddef>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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
  bool in_string() const { return in_string_; }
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

// The parser's own builder searches an ordered object for each key that it adds, which takes quadratic time.
class JsonBuilder {
 public:
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  static bool parse_error(std::size_t /*byte*/, const std::string& /*token*/, const auto& error) { throw error; }

  bool key(std::string& name) {
    auto& level = levels_.back();
    level.next = level.places.try_emplace(std::move(name), level.values.size()).first->second;
    return true;
  }

  bool end_array() { return add(close().values); }

  bool end_object() {
    auto level = close();
    std::vector<const std::string*> names(level.values.size());
    for (const auto& [name, index] : level.places) names[index] = &name;
    Json::object_t members;
    members.reserve(names.size());
    for (std::size_t i = 0; i < names.size(); ++i) members.emplace_back(*names[i], std::move(level.values[i]));
    return add(std::move(members));
  }

  Json take() { return std::move(levels_.front().values.front()); }

 private:
  struct Level {
    Json::array_t values;
    std::map<std::string, std::size_t> places;
    std::size_t next = SIZE_MAX;  // Of a key that comes twice, the last value stands.
  };

  bool open() { return levels_.emplace_back(), true; }

  Level close() {
    auto level = std::move(levels_.back());
    levels_.pop_back();
    return level;
  }

  bool add(Json value) {
    auto& level = levels_.back();
    (level.next < level.values.size() ? level.values[level.next] : level.values.emplace_back()) = std::move(value);
    return true;
  }

  std::vector<Level> levels_ = std::vector<Level>(1);
};

// Throws RequestError.
inline Json parse_json(std::string_view text) {
  constexpr std::size_t kMaxDepth = 64;
  if (is_nested_deeper(text, kMaxDepth)) throw RequestError{"the JSON is nested more than ", kMaxDepth, " deep"};
  try {
    JsonBuilder builder;
    Json::sax_parse(text, &builder);
    return builder.take();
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
