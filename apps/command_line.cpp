#include "apps/command_line.h"

#include <unistd.h>

#include <algorithm>
#include <boost/program_options/parsers.hpp>
#include <sstream>

#include "base/error.h"
#include "base/io.h"

namespace thaw::cli {
namespace {

// No abbreviations: one that works today could turn ambiguous with the next option.
constexpr int kStyle = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;

// Takes the options off the front of `words`. Each value is joined to its option, lest Boost take it for another one.
std::vector<std::string> take_options(const po::options_description& options, Words& words) {
  std::vector<std::string> taken;
  while (!words.empty() && words[0].size() > 1 && words[0].starts_with('-') && words[0] != "--") {
    const auto word = words[0];
    words = words.subspan(1);
    const bool is_long = word.starts_with("--");
    const auto head = is_long ? word.substr(0, word.find('=')) : word.substr(0, 2);
    const auto* option = options.find_nothrow(is_long ? head.substr(2) : head, false);
    if (option == nullptr || (is_long && head.substr(2) != option->long_name())) throw po::unknown_option{head};
    if (head != word || option->semantic()->min_tokens() == 0 || words.empty()) {
      taken.push_back(word);
      continue;
    }
    if (words[0].empty()) {
      taken.insert(taken.end(), {word, ""});  // Boost refuses `--name=`.
    } else {
      taken.push_back(concat("--", option->long_name(), '=', words[0]));
    }
    words = words.subspan(1);
  }
  return taken;
}

}  // namespace

CommandLine::CommandLine(std::string_view name, const po::options_description& options, Words words,
                         std::size_t subjects)
    : operands_{words} {
  const auto take_subject = [&] {
    subjects_.push_back(operands_.front());
    operands_ = operands_.subspan(1);
  };
  try {
    std::vector<std::string> taken;
    while (true) {
      std::ranges::move(take_options(options, operands_), std::back_inserter(taken));
      if (operands_.empty() || operands_.front() == "--" || subjects_.size() == subjects) break;
      take_subject();
    }
    po::store(po::command_line_parser{taken}.options(options).style(kStyle).run(), values_);
  } catch (const po::error& error) {
    throw BadInput{printable(error.what()), "; see ", name, " --help"};
  }
  after_separator_ = !operands_.empty() && operands_.front() == "--";
  if (after_separator_) operands_ = operands_.subspan(1);
  while (!operands_.empty() && subjects_.size() < subjects) take_subject();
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
  constexpr unsigned kWidth = 100;
  po::options_description offered{"Options", kWidth};
  for (const auto& option : options.options()) {
    if (!option->description().empty()) offered.add(option);
  }
  std::ostringstream text;
  text << usage << '\n' << offered;
  write_all(STDOUT_FILENO, text.str());
}

void say(std::string_view message) {
  const auto line = concat("thaw: ", printable(message), '\n');
  retry_interrupted([&] { return ::write(STDERR_FILENO, line.data(), line.size()); });
}

}  // namespace thaw::cli
