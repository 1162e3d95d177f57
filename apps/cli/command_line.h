#pragma once

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/value_semantic.hpp>
#include <boost/program_options/variables_map.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace thaw::cli {

namespace po = boost::program_options;

using Words = std::span<const std::string>;

constexpr int kFailed = 125;

// A subcommand's words. Options end at the first operand, so that what follows belongs to the user's program.
class CommandLine {
 public:
  // Throws RequestError. `name` is what the user typed, for messages.
  // Up to `subjects` words, such as a sandbox's id, may stand among the options without ending them.
  CommandLine(std::string_view name, const po::options_description& options, Words words, std::size_t subjects = 0);

  bool has(const char* option) const { return values_.count(option) != 0; }
  std::optional<std::string> value(const char* option) const;
  std::vector<std::string> values(const char* option) const;

  const std::vector<std::string>& subjects() const { return subjects_; }
  Words operands() const { return operands_; }
  bool after_separator() const { return after_separator_; }  // Whether `--` came before the operands.

 private:
  po::variables_map values_;
  std::vector<std::string> subjects_;
  Words operands_;
  bool after_separator_ = false;
};

// An option's value, with its name in the help. Where an option is given twice, the last one counts.
po::value_semantic* takes(const char* value_name);

// "; did you mean 'NAME'?" for the name that is nearest to a mistyped word, or else "; see PROGRAM --help".
std::string hint_for(std::string_view word, const std::vector<std::string>& names, std::string_view program);

// Leaves out the options that have no description.
void print_help(std::string_view usage, const po::options_description& options);

// One line on standard error.
void say(std::string_view message);

}  // namespace thaw::cli
