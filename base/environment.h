#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace thaw {

inline std::optional<std::string> find_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no thread of ours changes the environment.
  return value == nullptr ? std::nullopt : std::optional<std::string>{value};
}

// Empty if it is not set.
inline std::string variable(const char* name) { return find_variable(name).value_or(""); }

}  // namespace thaw
