#include "apps/mcp/answer.h"

#include <algorithm>

#include "base/text.h"
#include "base/units.h"

namespace thaw::mcp {
namespace {

constexpr std::size_t kMostContinuations = 3;

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0) == 0x80; }

std::string_view whole_end(std::string_view text, std::size_t size) {
  text.remove_prefix(text.size() - std::min(size, text.size()));
  for (std::size_t step = 0; step < kMostContinuations && !text.empty() && continues_character(text[0]); ++step) {
    text.remove_prefix(1);
  }
  return text;
}

std::string_view image_type(std::string_view bytes) {
  constexpr std::size_t kRiffHeader = 8;
  if (bytes.starts_with("\x89PNG\r\n\x1a\n")) return "image/png";
  if (bytes.starts_with("\xff\xd8\xff")) return "image/jpeg";
  if (bytes.starts_with("GIF87a") || bytes.starts_with("GIF89a")) return "image/gif";
  if (bytes.starts_with("RIFF") && bytes.size() > kRiffHeader && bytes.substr(kRiffHeader).starts_with("WEBP")) {
    return "image/webp";
  }
  return "";
}

}  // namespace

std::optional<Image> as_image(std::string bytes) {
  const auto mime = image_type(bytes);
  return mime.empty() ? std::nullopt : std::optional{Image{mime, std::move(bytes)}};
}

void Answer::add(std::string_view lines) {
  if (!lines.empty() && !text.empty() && !text.ends_with('\n')) text += '\n';
  text += lines;
}

void Answer::add_image(std::string bytes, std::uint64_t largest) {
  constexpr std::uint64_t kAllImages = 6 * kMiB;  // Some clients hang up on a message over 10 MiB.
  auto image = as_image(std::move(bytes));
  if (!image) return;
  auto total = image->bytes.size();
  if (total > largest) return add(concat("[a picture over ", format_size(largest), " was left out]"));
  for (const auto& each : images) total += each.bytes.size();
  if (total > std::max(largest, kAllImages)) return add("[a picture was left out, since the others fill the answer]");
  images.push_back(*std::move(image));
}

std::string_view whole_start(std::string_view text, std::size_t size) {
  if (size >= text.size()) return text;
  for (std::size_t step = 0; step < kMostContinuations && size > 0 && continues_character(text[size]); ++step) --size;
  return text.substr(0, size);
}

void Excerpt::add(std::string_view data) {
  total_ += data.size();
  head_ += data.substr(0, limit_ - head_.size());
  tail_ += data;
  if (tail_.size() / 2 > limit_) tail_.erase(0, tail_.size() - limit_);
}

std::string Excerpt::text() const {
  if (total_ <= limit_) return head_;
  const auto start = whole_start(head_, limit_ / 2), end = whole_end(tail_, limit_ / 2);
  return concat(start, "\n[", total_ - start.size() - end.size(), " bytes left out]\n", end);
}

}  // namespace thaw::mcp
