#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "http/message.h"

namespace thaw::http {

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
