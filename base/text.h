#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thaw/error.h"

namespace thaw {

constexpr std::string_view kBlanks = " \t";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kHexDigits = "0123456789abcdef";

using detail::concat;

template <typename Items, typename ToText = std::identity>
std::string joined(const Items& items, std::string_view separator, const ToText& to_text = {}) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, std::invoke(to_text, item));
  return text;
}

std::string hex(std::uint64_t number);
inline bool is_hex(std::string_view text) { return text.find_first_not_of(kHexDigits) == std::string_view::npos; }

// Escapes control characters, so that foreign text can neither break a line nor steer a terminal.
std::string printable(std::string_view text);

// As `printable`, between quotes.
std::string quote(std::string_view text);

// Strictly: no overlong form, no surrogate, nothing above U+10FFFF.
bool is_utf8(std::string_view text);

std::string base64(std::string_view bytes);
std::string from_base64(std::string_view text);  // Throws RequestError.

// A percent sign that begins no escape stays.
std::string percent_decoded(std::string_view text);

std::string_view trimmed(std::string_view text);  // Of the blanks at both ends.
std::string_view without_byte_order_mark(std::string_view text);

std::string lower_case(std::string_view text);  // Of its ASCII letters.

// The parts between the separators, without the empty ones.
std::vector<std::string> split_at(std::string_view text, std::string_view separators);

// As `execve` takes them, with a null at the end.
std::vector<char*> pointers_to(const std::vector<std::string>& strings);

// Decimal digits and nothing else.
std::optional<std::uint64_t> parse_number(std::string_view text);

}  // namespace thaw
