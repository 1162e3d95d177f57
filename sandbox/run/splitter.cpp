#include "sandbox/run/splitter.h"

#include <utility>

#include "base/units.h"

namespace thaw {
namespace {

bool ends_line(char next) { return next == '\n' || next == '\r'; }
bool is_blank(char next) { return next == ' ' || next == '\t' || ends_line(next); }

}  // namespace

void Splitter::feed(std::string_view data) {
  for (const char next : data) {
    if (++offset_ == 2 && ((last_ == '\xff' && next == '\xfe') || (last_ == '\xfe' && next == '\xff'))) {
      throw RequestError{"the requests are in UTF-16; save them as UTF-8"};
    }
    take(next);
    if (next == '\r' || (next == '\n' && last_ != '\r')) ++line_;
    last_ = next;
  }
}

void Splitter::take(char next) {
  switch (mode_) {
    case Mode::kStart:
      if (next == '[' && piece_.text.empty()) {
        mode_ = Mode::kBracket;
      } else if (!is_blank(next) && kByteOrderMark.find(next) == std::string_view::npos) {
        mode_ = Mode::kLines;
      }
      return take_in_line(next);
    case Mode::kBracket: return take_after_bracket(next);
    case Mode::kLines: return take_in_line(next);
    case Mode::kIndented: return take_in_indented(next);
    case Mode::kArray: return take_in_array(next);
  }
}

// A first line such as `[1, 2]` is one bad request, and must get one answer.
void Splitter::take_after_bracket(char next) {
  if (is_blank(next)) return;
  mode_ = next == '{' || next == ']' ? Mode::kArray : Mode::kLines;
  if (mode_ == Mode::kArray) piece_ = {};
  take(next);
}

void Splitter::take_in_line(char next) {
  if (ends_line(next) && piece_.text.starts_with('{') && piece_.text.find_first_not_of(" \t", 1) == std::string::npos) {
    mode_ = Mode::kIndented;
    (nesting_ = {}).step('{');
    return;
  }
  if (ends_line(next)) return cut();
  append(next);
  // At any line's start, since files are joined with `cat`.
  if (piece_.text == kByteOrderMark) piece_ = {};
}

// No string goes past its line, and no member begins with a brace. So a broken request costs only itself.
void Splitter::take_in_indented(char next) {
  if (next == '{' && ends_line(last_) && nesting_.depth() == 1) {
    mode_ = Mode::kLines;
    cut();
    return take_in_line(next);
  }
  if (ends_line(next) && nesting_.in_string()) nesting_.step('"');
  nesting_.step(next);
  append(next);
  if (!nesting_.at_top()) return;
  mode_ = Mode::kLines;
  cut();
}

void Splitter::take_in_array(char next) {
  if (nesting_.at_top() && (next == ',' || next == ']')) {
    if (next == ']') mode_ = Mode::kStart;
    return cut();
  }
  nesting_.step(next);
  append(next);
  if (next == '}' && nesting_.at_top()) cut();
}

void Splitter::append(char next) {
  if (piece_.line == 0 && is_blank(next)) return;
  if (piece_.line == 0) piece_.line = line_;
  if (piece_.text.size() == kMaxBytes) {
    piece_.text = std::string{};
    piece_.problem = concat("the request is larger than ", format_size(kMaxBytes));
  }
  if (piece_.problem.empty()) piece_.text += next;
}

void Splitter::cut() {
  if (piece_.line != 0) whole_.push_back(std::exchange(piece_, {}));
}

void Splitter::finish() {
  if (mode_ == Mode::kArray && piece_.line == 0)
    piece_ = {.line = line_, .problem = "the array has no closing bracket"};
  cut();
}

std::optional<Splitter::Piece> Splitter::next() {
  if (whole_.empty()) return std::nullopt;
  auto piece = std::move(whole_.front());
  whole_.pop_front();
  return piece;
}

}  // namespace thaw
