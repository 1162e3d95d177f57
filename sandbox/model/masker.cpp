#include "sandbox/model/masker.h"

#include <algorithm>

namespace thaw {

Masker::Masker(const Variables& secrets) {
  for (const auto& [name, value] : secrets) {
    if (value.empty()) continue;
    values_.push_back(value);
    std::string on_terminal;
    for (const char c : value) on_terminal.append(c == '\n' ? "\r" : "").push_back(c);
    if (on_terminal != value) values_.push_back(std::move(on_terminal));
  }
}

std::string Masker::push(std::string data) {
  if (values_.empty()) return data;
  held_ += data;
  auto end = held_.size();
  for (const std::string_view value : values_) {
    for (auto at = held_.size() - std::min(held_.size(), value.size() - 1); at < end; ++at) {
      if (value.starts_with(std::string_view{held_}.substr(at))) end = at;
    }
  }
  return take(end);
}

std::string Masker::finish() { return take(held_.size()); }

// Secrets that overlap become one mask, so that no part of either shows.
std::string Masker::take(std::size_t end) {
  std::vector<std::pair<std::size_t, std::size_t>> found;
  for (const auto& value : values_) {
    for (auto at = held_.find(value); at < end; at = held_.find(value, at + 1))
      found.emplace_back(at, at + value.size());
  }
  std::ranges::sort(found);
  std::string shown;
  for (const auto& [first, last] : found) {
    if (first >= covered_) shown.append(held_, covered_, first - covered_).append("***");
    covered_ = std::max(covered_, last);
  }
  if (covered_ < end) shown.append(held_, covered_, end - covered_);
  covered_ -= std::min(covered_, end);
  held_.erase(0, end);
  return shown;
}

std::string mask(std::string text, const Variables& secrets) {
  Masker masker{secrets};
  text = masker.push(std::move(text));
  return text += masker.finish();
}

void Digest::add_field(std::string_view bytes) {
  auto masked = masker_.push(std::string{bytes});
  masked += masker_.finish();
  hash_.add(std::to_string(masked.size()) + ':');
  hash_.add(masked);
}

std::string Digest::finish() {
  hash_.add(masker_.finish());
  return hash_.digest();
}

std::string digest_of(std::string_view bytes, const Variables& secrets) {
  return Sha256{mask(std::string{bytes}, secrets)}.digest();
}

}  // namespace thaw
