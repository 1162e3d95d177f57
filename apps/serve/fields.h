#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "thaw/command.h"

namespace thaw::serve {

// A request's JSON object. Each field can be taken once, and null counts as absent. All calls throw http::Error.
class Fields {
 public:
  explicit Fields(Json object, std::string place = {});
  static Fields parse(std::string_view text);  // No text is an empty object.

  std::optional<Json> take(const char* name);
  std::optional<std::string> text(const char* name);
  std::string required_text(const char* name);
  std::optional<bool> flag(const char* name);
  std::optional<std::uint64_t> number(const char* name, std::uint64_t most);
  std::optional<std::vector<std::string>> words(const char* name);
  Variables variables(const char* name);
  Fields object(const char* name);
  bool has(const char* name) const;

  // Refuses `value`, which asks for what thaw does not do.
  void refuse_flag(const char* name, bool value, std::string_view why);
  // Refuses whatever has not been taken, unless it is false or empty.
  void finish() const;

  const Json& rest() const { return object_; }

 private:
  std::optional<Json> take(const char* name, bool (Json::*is_right)() const noexcept, std::string_view wanted);

  Json object_;
  std::string place_;
};

}  // namespace thaw::serve
