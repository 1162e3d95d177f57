#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "apps/mcp/answer.h"
#include "apps/mcp/sandboxes.h"

// The tools for files. All throw std::runtime_error, in words for the model.
namespace thaw::mcp {

struct Lines {
  std::uint64_t first = 1, count = UINT64_MAX;
};

struct Edit {
  std::string old_text, new_text;
  bool everywhere = false;
};

// As many whole lines as fit in `limit`, and then where to go on, if there are more.
std::string page_of(std::string_view text, Lines lines, std::size_t limit);

// Returns the number of places. In a text with CRLF line ends, the edit's LFs stand for those.
std::size_t apply_edit(std::string& text, Edit edit);

// Text, a picture, or the entries of a folder.
Answer read_file(Sandbox& sandbox, const std::string& path, Lines lines, const Policy& policy);

// A file that exists keeps its permissions.
Answer write_file(Sandbox& sandbox, const std::string& path, std::string_view contents);
Answer edit_file(Sandbox& sandbox, const std::string& path, const Edit& edit);

}  // namespace thaw::mcp
