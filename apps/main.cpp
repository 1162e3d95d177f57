#include <unistd.h>

#include <array>
#include <vector>

#include "apps/command_line.h"
#include "apps/subcommands.h"
#include "base/error.h"
#include "base/io.h"

namespace thaw::cli {
namespace {

struct Subcommand {
  std::string_view name, summary;
  int (*run)(Words);
};

constexpr std::array kSubcommands{
    Subcommand{"run", "run a script, code or a command in a fresh virtual machine", run},
    Subcommand{"doctor", "check whether this host can run sandboxes", doctor},
};

std::string usage() {
  constexpr std::size_t kNameWidth = 10;
  std::string text = "usage: thaw COMMAND [ARG...]\n\nRuns untrusted code in microVMs restored from a snapshot.\n\n";
  for (const auto& command : kSubcommands) {
    text += concat("  ", command.name, std::string(kNameWidth - command.name.size(), ' '), command.summary, '\n');
  }
  return text + "\n`thaw COMMAND --help` lists a command's options.\n";
}

int dispatch(Words words) {
  if (words.empty()) throw BadInput{"no command given; see thaw --help"};
  const auto& name = words.front();
  for (const auto& command : kSubcommands) {
    if (command.name == name) return command.run(words.subspan(1));
  }
  if (name == "--help" || name == "-h" || name == "help") {
    write_all(STDOUT_FILENO, usage());
  } else if (name == "--version") {
    write_all(STDOUT_FILENO, "thaw " THAW_VERSION "\n");
  } else {
    throw BadInput{"unknown ", name.starts_with('-') ? "option " : "command ", quote(name), "; see thaw --help"};
  }
  return 0;
}

}  // namespace
}  // namespace thaw::cli

int main(int argc, char** argv) {
  try {
    thaw::fill_standard_streams();
    return thaw::cli::dispatch(std::vector<std::string>{argv + std::min(argc, 1), argv + argc});
  } catch (const std::exception& error) {
    thaw::cli::say(error.what());
    return thaw::cli::kFailed;
  }
}
