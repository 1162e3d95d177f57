#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace thaw {

// Joins strings and numbers into a message.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::integral<Part> && !std::same_as<Part, char>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

std::string hex(std::uint64_t number);

// Escapes control characters, so that foreign text can neither break a line nor steer a terminal.
std::string printable(std::string_view text);

// As `printable`, between quotes.
std::string quote(std::string_view text);

// Strictly: no overlong form, no surrogate, nothing above U+10FFFF.
bool is_utf8(std::string_view text);

std::string base64(std::string_view bytes);
std::string from_base64(std::string_view text);  // Throws BadInput.

std::string lower_case(std::string_view text);  // Of its ASCII letters.

// The parts between the separators, without the empty ones.
std::vector<std::string> split_at(std::string_view text, std::string_view separators);

// As `execve` takes them, with a null at the end.
std::vector<char*> pointers_to(const std::vector<std::string>& strings);

// Decimal digits and nothing else.
std::optional<std::uint64_t> parse_number(std::string_view text);

}  // namespace thaw
