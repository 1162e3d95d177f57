#include "apps/command_line.h"

#include <unistd.h>

#include <boost/program_options/parsers.hpp>
#include <sstream>

#include "base/error.h"
#include "base/io.h"

namespace thaw::cli {
namespace {

// No abbreviations: one that works today could turn ambiguous with the next option.
constexpr int kStyle = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;

bool takes_next_word(const po::options_description& options, const std::string& word) {
  const auto* option = options.find_nothrow(word.starts_with("--") ? word.substr(2) : word, false);
  return option != nullptr && option->semantic()->min_tokens() > 0;
}

std::size_t count_option_words(const po::options_description& options, Words words) {
  std::size_t count = 0;
  while (count < words.size() && words[count].size() > 1 && words[count].starts_with('-') && words[count] != "--") {
    count += takes_next_word(options, words[count]) ? 2U : 1U;
  }
  return std::min(count, words.size());
}

}  // namespace

CommandLine::CommandLine(std::string_view name, const po::options_description& options, Words words) {
  try {
    const auto head = words.first(count_option_words(options, words));
    operands_ = words.subspan(head.size());
    po::store(po::command_line_parser{{head.begin(), head.end()}}.options(options).style(kStyle).run(), values_);
  } catch (const po::error& error) {
    throw BadInput{printable(error.what()), "; see thaw ", name, " --help"};
  }
  after_separator_ = !operands_.empty() && operands_.front() == "--";
  if (after_separator_) operands_ = operands_.subspan(1);
}

std::vector<std::string> CommandLine::values(const char* option) const {
  return has(option) ? values_[option].as<std::vector<std::string>>() : std::vector<std::string>{};
}

std::optional<std::string> CommandLine::value(const char* option) const {
  return has(option) ? std::optional{values(option).back()} : std::nullopt;
}

po::value_semantic* takes(const char* value_name) {
  return po::value<std::vector<std::string>>()->value_name(value_name);
}

void print_help(std::string_view usage, const po::options_description& options) {
  std::ostringstream text;
  text << usage << '\n' << options;
  write_all(STDOUT_FILENO, text.str());
}

void say(std::string_view message) {
  const auto line = concat("thaw: ", printable(message), '\n');
  retry_interrupted([&] { return ::write(STDERR_FILENO, line.data(), line.size()); });
}

}  // namespace thaw::cli
