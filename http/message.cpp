#include "http/message.h"

#include <algorithm>

#include "base/text.h"
#include "http/parser.h"

namespace thaw::http {

bool same_but_for_case(std::string_view one, std::string_view other) {
  return one.size() == other.size() && lower_case(one) == lower_case(other);
}

std::string_view Head::header(std::string_view name) const {
  const auto found =
      std::ranges::find_if(headers, [&](const auto& pair) { return same_but_for_case(pair.first, name); });
  return found == headers.end() ? std::string_view{} : found->second;
}

std::string Head::media_type() const {
  const auto type = header("Content-Type");
  return lower_case(type.substr(0, type.find_first_of("; \t")));
}

Pairs Head::query() const {
  return parse_query(std::string_view{target}.substr(std::min(path().size() + 1, target.size())));
}

std::optional<std::string> Head::parameter(std::string_view name) const {
  for (auto& [key, value] : query()) {
    if (key == name) return std::move(value);
  }
  return std::nullopt;
}

Pairs parse_query(std::string_view text) {
  Pairs pairs;
  for (auto& pair : split_at(text, "&")) {
    std::ranges::replace(pair, '+', ' ');
    const auto equals = std::min(pair.find('='), pair.size());
    pairs.emplace_back(percent_decoded(pair.substr(0, equals)),
                       percent_decoded(pair.substr(std::min(equals + 1, pair.size()))));
  }
  return pairs;
}

std::string header_lines(const Pairs& headers) {
  std::string lines;
  for (const auto& [name, value] : headers) lines += concat(name, ": ", value, "\r\n");
  return lines + "\r\n";
}

std::string response_head(int status, const Pairs& headers) {
  return concat("HTTP/1.1 ", status, ' ', reason_phrase(status), "\r\n", header_lines(headers));
}

std::string chunk_of(std::string_view data) {
  return data.empty() ? "" : concat(hex(data.size()), "\r\n", data, "\r\n");
}

}  // namespace thaw::http
