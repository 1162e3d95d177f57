#include "apps/serve/fields.h"

#include <algorithm>

#include "http/message.h"

namespace thaw::serve {

Fields::Fields(Json object, std::string place) : object_(std::move(object)), place_{std::move(place)} {
  if (!object_.is_object()) throw http::Error{400, "found a JSON ", object_.type_name(), "; a request is an object"};
}

// An object keeps its members in order, and parsing takes the square of their number.
Fields Fields::parse(std::string_view text) {
  constexpr std::size_t kMaxMembers = 20'000;
  Nesting nesting;
  for (const char next : text) nesting.step(next);
  if (nesting.members() > kMaxMembers) throw http::Error{413, "the JSON has more than ", kMaxMembers, " members"};
  return Fields{text.empty() ? Json::object() : parse_json(text)};
}

bool Fields::has(const char* name) const { return object_.contains(name) && !object_.at(name).is_null(); }

std::optional<Json> Fields::take(const char* name) {
  std::optional<Json> value;
  if (has(name)) value.emplace(std::move(object_[name]));
  object_.erase(name);
  return value;
}

std::optional<Json> Fields::take(const char* name, bool (Json::*is_right)() const noexcept, std::string_view wanted) {
  auto value = take(name);
  if (value && !((*value).*is_right)()) {
    throw http::Error{400, place_, name, ": found a JSON ", value->type_name(), "; give ", wanted};
  }
  return value;
}

std::optional<std::string> Fields::text(const char* name) {
  auto value = take(name, &Json::is_string, "a string");
  return value ? std::optional{std::move(value->get_ref<std::string&>())} : std::nullopt;
}

std::string Fields::required_text(const char* name) {
  if (auto value = text(name)) return std::move(*value);
  throw http::Error{400, place_, name, " is missing"};
}

std::optional<bool> Fields::flag(const char* name) {
  const auto value = take(name, &Json::is_boolean, "true or false");
  return value ? std::optional{value->get<bool>()} : std::nullopt;
}

std::optional<std::uint64_t> Fields::number(const char* name, std::uint64_t most) {
  const auto value = take(name, &Json::is_number, "a number");
  if (!value) return std::nullopt;
  const auto number = value->get<double>();
  if (number < 0 || number > static_cast<double>(most))
    throw http::Error{400, place_, name, ": give a number from 0 to ", most};
  return static_cast<std::uint64_t>(std::ceil(number));
}

std::optional<std::vector<std::string>> Fields::words(const char* name) {
  const auto value = take(name, &Json::is_array, "a list of strings");
  if (!value) return std::nullopt;
  if (!std::ranges::all_of(*value, &Json::is_string)) throw http::Error{400, place_, name, ": give a list of strings"};
  return value->get<std::vector<std::string>>();
}

Variables Fields::variables(const char* name) {
  const auto value = take(name, &Json::is_object, "an object from names to strings");
  if (!value) return {};
  if (!std::ranges::all_of(*value, &Json::is_string))
    throw http::Error{400, place_, name, ": each value must be a string"};
  return value->get<Variables>();
}

Fields Fields::object(const char* name) {
  return Fields{take(name, &Json::is_object, "an object").value_or(Json::object()), concat(place_, name, '.')};
}

void Fields::refuse_flag(const char* name, bool value, std::string_view why) {
  if (flag(name) == value) throw http::Error{400, place_, name, ": ", why};
}

void Fields::finish() const {
  for (const auto& [name, value] : object_.items()) {
    if (value.empty() || value == false || (value.is_string() && value.get_ref<const std::string&>().empty())) continue;
    throw http::Error{400, "thaw does not support the field ", quote(place_ + name)};
  }
}

}  // namespace thaw::serve
