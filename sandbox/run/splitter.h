#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace thaw {

// Cuts a stream into requests: its lines, indented objects, or the elements of an array of objects.
// Each is given out as soon as it ends.
class Splitter {
 public:
  static constexpr std::size_t kMaxBytes = 64 << 20;

  struct Piece {
    std::string text;
    std::size_t line = 0;  // Where it starts, from 1.
    std::string problem;   // Why there is no text, if so.
  };

  // Throws RequestError for UTF-16.
  void feed(std::string_view data);
  void finish();
  std::optional<Piece> next();

 private:
  enum class Mode { kStart, kBracket, kLines, kIndented, kArray };

  void take(char next);
  void take_after_bracket(char next);
  void take_in_line(char next);
  void take_in_indented(char next);
  void take_in_array(char next);
  void append(char next);
  void cut();

  Mode mode_ = Mode::kStart;
  Nesting nesting_;
  Piece piece_;
  std::deque<Piece> whole_;
  std::size_t line_ = 1, offset_ = 0;
  char last_ = 0;
};

}  // namespace thaw
