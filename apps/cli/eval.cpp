#include <unistd.h>

#include <array>
#include <utility>

#include "apps/cli/options.h"
#include "apps/cli/report.h"
#include "apps/cli/signals.h"
#include "base/error.h"
#include "base/io.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kEvalUsage = R"(usage: thaw eval ID [OPTION...] [-c CODE | FILE]

Runs a cell in an interpreter of a live sandbox, which keeps its state, and prints its value.
Without -c or FILE, the code comes from standard input. Ctrl-C interrupts the cell; a second one leaves.
An interpreter outlasts its cells, so its variables, secrets, user and working folder are the sandbox's:
give --env, --secret, --user and --workdir to thaw create.
)";

// Parsed only so that the refusal can say where they belong.
constexpr std::array kOptionsOfCreate{"env", "secret", "user", "workdir"};

void add_eval_options(AddOption& add) {
  add_code_options(add);
  add("context", takes("NAME"), "the interpreter, of which each language has its own; default: default");
  add_file_option(add);
  add_limit_options(add);
  add_jail_option(add);
  for (const char* option : kOptionsOfCreate) add(option, takes(""), "");
  add("json", "print one JSON result, with every format of each value");
  add("out", takes("DIR"), "copy the files that it created or changed there");
}

Code read_cell(const CommandLine& line) {
  const auto& words = line.subjects();
  Code code{.language = read_language(line)};
  if (const auto source = line.value("code")) {
    if (words.size() > 1) throw RequestError{quote(words[1]), " comes with -c; give the code in one way"};
    code.source = *source;
  } else if (words.size() > 1 && words[1] != "-") {
    code.source = read_source(words[1]);
    code.file_name = words[1].substr(words[1].rfind('/') + 1);
  } else if (words.size() == 1 && piped_input() < 0) {
    throw RequestError{"there is nothing to run; give -c CODE, FILE or standard input"};
  } else {
    code.source = read_to_end(STDIN_FILENO, kMaxSource);
  }
  return code;
}

void print_text(int fd, const std::string& text) { print(fd, text.ends_with('\n') ? text : text + '\n'); }

void print_values(const Result& result) {
  for (const auto& display : result.results.value_or(std::vector<Display>{})) {
    if (const auto text = display.find("text/plain"); text != display.end()) print_text(STDOUT_FILENO, text->second);
  }
  if (const auto& error = result.error) {
    print_text(STDERR_FILENO, error->traceback.empty() ? concat(error->type, ": ", error->message) : error->traceback);
  }
}

int wait_and_report(Process& cell, const CommandLine& line) {
  try {
    const bool as_json = line.has("json");
    const auto result = as_json ? cell.collect() : cell.stream(print_output);
    if (!as_json) print_values(result);
    return report(result, as_json);
  } catch (const std::exception& error) {
    say(hide_secrets(error.what(), secrets_to_hide(line)));
    return kFailed;
  }
}

int eval(const CommandLine& line) {
  for (const char* option : kOptionsOfCreate) {
    if (!line.has(option)) continue;
    throw RequestError{"--", option, ": an interpreter keeps what it started with; give this option to thaw create"};
  }
  auto request = read_request(line);
  request.command.code = read_cell(line);
  request.command.context = line.value("context").value_or("default");
  check_host_paths(request);
  auto sandbox = attach_subject(line);
  copy_inputs(sandbox, request);

  const HeldSignals signals{SIGINT};
  auto cell = sandbox.start(request.command);
  signals.watch([&cell, again = false](int number) mutable {
    if (std::exchange(again, true)) die_of(number);
    cell.signal(number);
  });
  ::_exit(wait_and_report(cell, line));
}

}  // namespace

constexpr Subcommand kEval{.name = "eval",
                           .summary = "run a cell in a live sandbox's interpreter, which keeps its state",
                           .usage = kEvalUsage,
                           .examples = "  thaw eval $id -c 'x = 6'; thaw eval $id -c 'x * 7'\n",
                           .options = add_eval_options,
                           .subjects = "a sandbox's id",
                           .least = 1,
                           .most = 2,
                           .run = eval};

}  // namespace thaw::cli
