#include "http/bodies.h"

#include <zlib.h>

#include <algorithm>
#include <memory>

#include "base/units.h"
#include "http/message.h"

namespace thaw::http {
namespace {

class Inflater {
 public:
  explicit Inflater(Source source) : source_{std::move(source)} {
    constexpr int kGzipOnly = MAX_WBITS + 16;
    if (::inflateInit2(&stream_, kGzipOnly) != Z_OK) throw std::bad_alloc{};
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { ::inflateEnd(&stream_); }

  std::string read_some() {
    std::string output(64 * kKiB, '\0');
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = static_cast<uInt>(output.size());
    while (stream_.avail_out == output.size()) {
      if (stream_.avail_in == 0 && !refill()) {
        if (is_whole_) break;
        throw Error{400, "the gzip data was cut short"};
      }
      if (is_whole_) ::inflateReset(&stream_);  // Another member follows.
      const int result = ::inflate(&stream_, Z_NO_FLUSH);
      if (result != Z_OK && result != Z_STREAM_END) throw Error{400, "the body is not valid gzip data"};
      is_whole_ = result == Z_STREAM_END;
    }
    output.resize(output.size() - stream_.avail_out);
    return output;
  }

 private:
  bool refill() {
    input_ = source_();
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(input_.size());
    return !input_.empty();
  }

  Source source_;
  std::string input_;
  z_stream stream_{};
  bool is_whole_ = false;
};

// Takes a value from the front of `text`. Browsers leave a backslash as it is, where others double it.
std::string take_value(std::string_view& text) {
  if (!text.starts_with('"')) {
    const auto value = text.substr(0, text.find_first_of("; \t"));
    text.remove_prefix(value.size());
    return std::string{value};
  }
  std::string value;
  for (text.remove_prefix(1); !text.empty() && text.front() != '"'; text.remove_prefix(1)) {
    if (text.starts_with("\\\\") || (text.starts_with("\\\"") && text.size() > 2)) text.remove_prefix(1);
    value += text.front();
  }
  return value;
}

// Of a header such as `form-data; name="file"`.
std::string parameter_of(std::string_view header, std::string_view name) {
  for (auto next = header.find(';'); next != std::string_view::npos; next = header.find(';')) {
    header.remove_prefix(std::min(header.find_first_not_of("; \t", next), header.size()));
    const auto key = header.substr(0, header.find('='));
    header.remove_prefix(std::min(key.size() + 1, header.size()));
    auto value = take_value(header);
    if (same_but_for_case(key, name)) return value;
  }
  return {};
}

// HTML's forms escape these three, and not the percent sign itself.
std::string without_form_escapes(std::string name) {
  for (const std::string_view escape : {"%22", "%0A", "%0D"}) {
    for (auto at = name.find(escape); at != std::string::npos; at = name.find(escape, at)) {
      name.replace(at, escape.size(), percent_decoded(escape));
    }
  }
  return name;
}

}  // namespace

Source gunzipped(Source source) {
  return [inflater = std::make_shared<Inflater>(std::move(source))] { return inflater->read_some(); };
}

Multipart::Multipart(std::string_view content_type, Source source) : source_{std::move(source)} {
  const auto boundary = parameter_of(content_type, "boundary");
  if (boundary.empty()) throw Error{400, "the multipart body has no boundary"};
  delimiter_ = "\r\n--" + boundary;
}

void Multipart::fill() {
  const auto piece = source_();
  if (piece.empty()) throw Error{400, "the multipart body was cut short"};
  input_ += piece;
}

std::string Multipart::read_some() {
  while (true) {
    const auto found = input_.find(delimiter_);
    // Without a delimiter, the last bytes may still begin one.
    const auto count = found != std::string::npos ? found : input_.size() - std::min(input_.size(), delimiter_.size());
    if (count != 0 || found == 0) {
      auto piece = input_.substr(0, count);
      input_.erase(0, count);
      return piece;
    }
    fill();
  }
}

std::optional<Multipart::Part> Multipart::next() {
  constexpr std::string_view kEmptyLine = "\r\n\r\n", kDisposition = "content-disposition:";
  while (!read_some().empty()) {
  }
  while (input_.size() < delimiter_.size() + 2) fill();
  if (input_.compare(delimiter_.size(), 2, "--") == 0) return std::nullopt;
  input_.erase(0, delimiter_.size());
  while (input_.find(kEmptyLine) == std::string::npos) {
    if (input_.size() > kMaxHead) throw Error{431, "a part's headers take more than ", format_size(kMaxHead)};
    fill();
  }
  const auto end = input_.find(kEmptyLine);
  Part part;
  for (const auto& line : split_at(input_.substr(0, end), "\r\n")) {
    if (!lower_case(line).starts_with(kDisposition)) continue;
    part = {parameter_of(line, "name"), without_form_escapes(parameter_of(line, "filename"))};
  }
  input_.erase(0, end + kEmptyLine.size());
  return part;
}

}  // namespace thaw::http
