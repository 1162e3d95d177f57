#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "apps/mcp/sandboxes.h"

// What a tool tells the model, in a size that a model can take.
namespace thaw::mcp {

struct Image {
  std::string_view mime;
  std::string bytes;
};

// By their first bytes, since a client may fail a whole conversation over a picture that is not what it is called.
std::optional<Image> as_image(std::string bytes);

struct Answer {
  std::string text;
  std::vector<Image> images;
  bool failed = false;
  bool context_lost = false;

  void add(std::string_view lines);                          // From the start of a line. Nothing, if it is empty.
  void add_image(std::string bytes, std::uint64_t largest);  // Or a note, if it does not fit. Nothing, if it is none.
};

// The longest start of `text` within `size` that cuts no character in two.
std::string_view whole_start(std::string_view text, std::size_t size);

// The two ends of a stream: the start says what ran, and the end what went wrong.
class Excerpt {
 public:
  explicit Excerpt(std::size_t limit) : limit_{limit} {}

  void add(std::string_view data);
  std::string text() const;

 private:
  std::size_t limit_;
  std::uint64_t total_ = 0;
  std::string head_, tail_;
};

// Runs a cell or a command to its end. A stop request interrupts a cell, and kills a command.
Answer execute(Sandbox& sandbox, Command command, const Policy& policy, const std::stop_token& stop);

}  // namespace thaw::mcp
