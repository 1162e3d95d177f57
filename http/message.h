#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"

namespace thaw::http {

// A refusal, in words that the client is shown.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  Error(int status, const Parts&... parts) : std::runtime_error{concat(parts...)}, status_{status} {}

  int status() const { return status_; }

 private:
  int status_;
};

using Pairs = std::vector<std::pair<std::string, std::string>>;

// Of a request or of a response.
struct Head {
  std::string method, target;
  int status = 0;
  Pairs headers;
  std::optional<std::uint64_t> length;
  bool is_chunked = false, keeps_alive = false, upgrades = false;
  bool knows_chunks = true;  // HTTP/1.0 does not.

  std::string_view header(std::string_view name) const;  // The first of that name, in any case, or nothing.
  std::string media_type() const;                        // In lower case, without its parameters.
  std::string_view path() const { return std::string_view{target}.substr(0, target.find('?')); }
  Pairs query() const;
  std::optional<std::string> parameter(std::string_view name) const;
};

bool same_but_for_case(std::string_view one, std::string_view other);

Pairs parse_query(std::string_view text);

// The status line and the headers, with the empty line after them.
std::string response_head(int status, const Pairs& headers);
std::string header_lines(const Pairs& headers);
std::string chunk_of(std::string_view data);
constexpr std::string_view kLastChunk = "0\r\n\r\n";

constexpr std::size_t kMaxHead = 32 << 10;

// Reads one message. Each call takes what it can use from the front of `input`, and throws Error for a fault.
class Parser {
 public:
  enum class Kind { kRequest, kResponse };

  Parser() : Parser{Kind::kRequest} {}
  explicit Parser(Kind kind);
  Parser(Parser&&) noexcept;
  Parser& operator=(Parser&&) noexcept;
  ~Parser();

  bool read_head(std::string& input);         // Returns whether it is whole.
  std::string read_body(std::string& input);  // Without the chunks' framing.

  const Head& head() const;
  bool is_done() const;

  class State;

 private:
  std::unique_ptr<State> state_;
};

std::string reason_phrase(int status);

}  // namespace thaw::http
