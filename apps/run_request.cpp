#include "apps/run_request.h"

#include <fcntl.h>

#include "base/error.h"
#include "base/io.h"
#include "base/units.h"
#include "thaw/code.h"

namespace thaw::cli {
namespace {

constexpr std::size_t kMaxScript = 64 * kMiB;
constexpr std::string_view kThreeWays = "give one of FILE, -c CODE or -- COMMAND; see thaw run --help";

std::optional<Language> chosen_language(const CommandLine& line) {
  const auto name = line.value("lang");
  if (!name) return std::nullopt;
  const auto language = parse_language(*name);
  if (!language) throw BadInput{"--lang: ", quote(*name), " is unknown; give python, bash or js"};
  return language;
}

RunRequest::Script read_script(const std::string& path) {
  try {
    return {.name = path.substr(path.rfind('/') + 1), .source = read_file(path, kMaxScript)};
  } catch (const std::system_error& error) {
    throw BadInput{"cannot read ", quote(path), ": ", error.code().message(),
                   "; check the path, or put -- before a command that is in the sandbox"};
  } catch (const BadInput& error) {
    throw BadInput{"cannot run ", quote(path), ": ", error.what(),
                   "; give source code, and send data on standard input"};
  }
}

void choose_program(const CommandLine& line, RunRequest& request) {
  const auto language = chosen_language(line);
  const auto operands = line.operands();
  auto& argv = request.command.argv;
  if (const auto code = line.value("code")) {
    if (!operands.empty()) throw BadInput{quote(operands.front()), " follows the code; ", kThreeWays};
    argv = argv_for_code(language.value_or(Language::kPython), *code);
  } else if (operands.empty()) {
    throw BadInput{"there is nothing to run; ", kThreeWays};
  } else if (line.after_separator()) {
    argv.assign(operands.begin(), operands.end());
  } else {
    const auto& script = request.script.emplace(read_script(operands.front()));
    argv = argv_for_file(language ? language : detect_language(script.name, script.source), script.name, script.source);
    argv.insert(argv.end(), operands.begin() + 1, operands.end());
  }
}

}  // namespace

po::options_description run_options() {
  po::options_description options{"Options", 100};
  auto add = options.add_options();
  add("code,c", takes("CODE"), "run this code");
  add("lang", takes("NAME"), "python, bash or js; default: by FILE's extension or #! line, else python");
  add("env", takes("NAME=VALUE"), "set a variable; nothing is inherited");
  add("timeout", takes("TIME"), "as in 500ms, 5s or 2m; default: 60s");
  add("memory", takes("SIZE"), "the guest's RAM, as in 256M or 2G; default: 512M");
  add("cpus", takes("N"), "default: 1");
  add("image", takes("NAME"), "default: default");
  add("json", "print one JSON result instead of the output");
  add("cold", "boot instead of restoring");
  add("trace", takes("FILE"), "write the run's phases there, for Perfetto");
  add("help,h", "print this");
  return options;
}

RunRequest parse_run(const CommandLine& line) {
  RunRequest request;
  request.json = line.has("json");
  request.sandbox.cold = line.has("cold");
  if (const auto text = line.value("image")) request.sandbox.image = *text;
  if (const auto text = line.value("memory")) request.sandbox.memory_bytes = parse_size("--memory", *text);
  if (const auto text = line.value("cpus")) request.sandbox.cpus = parse_count("--cpus", *text);
  if (const auto text = line.value("timeout")) request.command.timeout = parse_duration("--timeout", *text);
  for (const auto& text : line.values("env")) {
    const auto equals = text.find('=');
    if (equals == 0 || equals == std::string::npos)
      throw BadInput{"--env: ", quote(text), " is not NAME=VALUE; give both"};
    request.command.env[text.substr(0, equals)] = text.substr(equals + 1);
  }
  choose_program(line, request);
  if (const auto path = line.value("trace")) {
    request.trace.reset(::open(path->c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!request.trace)
      throw BadInput{"--trace: cannot write ", quote(*path), ": ", describe_errno(errno), "; check the path"};
  }
  return request;
}

}  // namespace thaw::cli
