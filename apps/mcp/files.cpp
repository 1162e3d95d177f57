#include "apps/mcp/files.h"

#include <filesystem>

#include "base/error.h"
#include "base/units.h"

namespace thaw::mcp {
namespace {

constexpr std::uint64_t kLargestFile = 64 * kMiB;

std::string_view first_line(std::string_view text) {
  const auto end = text.find('\n');
  return end == std::string_view::npos ? text : text.substr(0, end + 1);
}

std::size_t count_of(std::string_view part, std::string_view text) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + part.size())) ++count;
  return count;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    (result += text.substr(0, at)) += to;
    if (result.size() > kLargestFile) throw RequestError{"the file would grow past ", format_size(kLargestFile)};
    text.remove_prefix(at + from.size());
  }
  return result += text;
}

std::string with_crlf(std::string_view text) { return replaced(replaced(text, "\r\n", "\n"), "\n", "\r\n"); }

std::string entries_of(Sandbox& sandbox, const std::string& folder) {
  std::string text;
  for (const auto& entry : sandbox.list(folder)) {
    text += printable(entry.path.substr(entry.path.rfind('/') + 1));
    switch (entry.kind) {
      case FileInfo::Kind::kFile: text += concat(" (", entry.size, " bytes)"); break;
      case FileInfo::Kind::kFolder: text += '/'; break;
      case FileInfo::Kind::kLink: text += " -> " + printable(entry.target); break;
      case FileInfo::Kind::kOther: break;
    }
    text += '\n';
  }
  return text;
}

}  // namespace

std::string page_of(std::string_view text, Lines lines, std::size_t limit) {
  if (text.empty()) return "[empty]";
  const auto total = count_of("\n", text) + (text.ends_with('\n') ? 0 : 1);
  if (lines.first > total) throw RequestError{"there is no line ", lines.first, "; the last is ", total};
  for (std::uint64_t line = 1; line < lines.first; ++line) text.remove_prefix(first_line(text).size());

  Answer page;
  auto next = lines.first;
  for (; !text.empty() && next - lines.first < lines.count; ++next) {
    const auto line = first_line(text);
    if (line.size() > limit - page.text.size()) break;
    page.text += line;
    text.remove_prefix(line.size());
  }
  if (next == lines.first) {
    page.text = whole_start(text, limit);
    page.add(concat("[line ", next, " has ", first_line(text).size(), " bytes, and is cut short]"));
    ++next;
  }
  if (next <= total) page.add(concat("[there are ", total, " lines; go on with offset ", next, ']'));
  return page.text;
}

std::size_t apply_edit(std::string& text, Edit edit) {
  if (edit.old_text.empty()) throw RequestError{"old_text is empty; write_file makes a whole file"};
  if (const auto ends = count_of("\r\n", text); ends != 0 && ends == count_of("\n", text)) {
    edit.old_text = with_crlf(edit.old_text);
    edit.new_text = with_crlf(edit.new_text);
  }
  const auto first = text.find(edit.old_text);
  if (first == std::string::npos)
    throw RequestError{"old_text is not in the file; it has to match exactly, spaces too"};
  // Places that overlap are two as well.
  if (!edit.everywhere && text.find(edit.old_text, first + 1) != std::string::npos) {
    throw RequestError{"old_text is in the file more than once; give more of the text around it, or set replace_all"};
  }
  const auto count = count_of(edit.old_text, text);
  text = replaced(text, edit.old_text, edit.new_text);
  return count;
}

Answer read_file(Sandbox& sandbox, const std::string& path, Lines lines, const Policy& policy) {
  // The mask comes before the cut, which could otherwise leave half of a secret.
  const auto show = [&](std::string text) {
    const auto& secrets = sandbox.options().defaults.secrets;  // The operator's, and those that it was saved with.
    return Answer{.text = page_of(hide_secrets(std::move(text), secrets), lines, policy.text_bytes)};
  };
  if (sandbox.is_folder(path)) return show(entries_of(sandbox, path));
  auto contents = sandbox.read_file(path, kLargestFile);
  if (auto image = as_image(contents)) {
    if (contents.size() <= policy.image_bytes) return {.images = {*std::move(image)}};
    throw RequestError{quote(path), " is a picture over ", format_size(policy.image_bytes), "; make a smaller copy"};
  }
  if (contents.find('\0') == std::string::npos) return show(std::move(contents));
  throw RequestError{quote(path), " has ", contents.size(), " bytes that are not text; look at it with code"};
}

Answer write_file(Sandbox& sandbox, const std::string& path, std::string_view contents) {
  sandbox.write_file(path, contents);
  return {.text = concat("Wrote ", contents.size(), " bytes.")};
}

Answer edit_file(Sandbox& sandbox, const std::string& path, const Edit& edit) {
  auto text = sandbox.read_file(path, kLargestFile);
  const auto count = apply_edit(text, edit);
  sandbox.write_file(path, text);
  return {.text = concat("Replaced ", count, count == 1 ? " place." : " places.")};
}

}  // namespace thaw::mcp
