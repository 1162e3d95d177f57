#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "thaw/command.h"

namespace thaw {

// Puts `***` in place of the secrets' values in a stream, however they are split between its pieces.
class Masker {
 public:
  explicit Masker(const Variables& secrets);

  // Holds back an end that could be the start of a secret.
  std::string push(std::string data);
  bool holds_back() const { return !held_.empty(); }
  std::string finish();

 private:
  std::string take(std::size_t end);

  std::vector<std::string> values_;
  std::string held_;
  std::size_t covered_ = 0;  // How much of `held_` a mask that has been given out stands for.
};

// For text that is whole.
std::string mask(std::string text, const Variables& secrets);

}  // namespace thaw
