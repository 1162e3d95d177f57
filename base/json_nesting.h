#pragma once

#include <cstddef>

namespace thaw {

// Follows the brackets and strings of JSON, without judging it.
class Nesting {
 public:
  void step(char next) {
    if (in_string_) {
      in_string_ = escaped_ || next != '"';
      escaped_ = !escaped_ && next == '\\';
    } else if (next == '"') {
      in_string_ = true;
    } else if (next == '{' || next == '[') {
      ++depth_;
    } else if ((next == '}' || next == ']') && depth_ > 0) {
      --depth_;
    } else if (next == ':') {
      ++members_;
    }
  }

  std::size_t depth() const { return depth_; }
  std::size_t members() const { return members_; }  // Of all objects so far.
  bool at_top() const { return depth_ == 0 && !in_string_; }

 private:
  std::size_t depth_ = 0, members_ = 0;
  bool in_string_ = false, escaped_ = false;
};

}  // namespace thaw
