#include <unistd.h>

#include <array>
#include <vector>

#include "apps/options.h"
#include "apps/subcommands.h"
#include "base/error.h"
#include "base/io.h"

namespace thaw::cli {
namespace {

constexpr std::array kSubcommands{&kRun,  &kBatch, &kReplay, &kCreate,  &kExec,   &kShell,
                                  &kEval, &kCopy,  &kList,   &kRemove,  &kPause,  &kResume,
                                  &kFork, &kSave,  &kImage,  &kCollect, &kVerify, &kDoctor, &kServe};

std::string usage() {
  constexpr std::size_t kNameWidth = 10;
  std::string text = "usage: thaw COMMAND [ARG...]\n\nRuns untrusted code in microVMs restored from a snapshot.\n\n";
  for (const auto* command : kSubcommands) {
    text += concat("  ", command->name, std::string(kNameWidth - command->name.size(), ' '), command->summary, '\n');
  }
  return text + "\n`thaw COMMAND --help` lists a command's options.\n";
}

int invoke(const Subcommand& command, Words words) {
  po::options_description options;
  auto add = options.add_options();
  if (command.options != nullptr) command.options(add);
  add("help,h", "print this");
  const auto name = concat("thaw ", command.name);
  const CommandLine line{name, options, words, command.most};
  if (line.has("help")) {
    print_help(command.usage, options);
    return 0;
  }
  try {
    if (line.subjects().size() < command.least) {
      throw BadInput{command.name, " needs ", command.subjects, "; see ", name, " --help"};
    }
    if (!command.takes_program && !line.operands().empty()) {
      throw BadInput{quote(line.operands().front()), " is one word too many; see ", name, " --help"};
    }
    return command.run(line);
  } catch (const std::exception& error) {
    throw BadInput{hide_secrets(error.what(), secrets_to_hide(line))};
  }
}

int dispatch(Words words) {
  if (words.empty()) throw BadInput{"no command given; see thaw --help"};
  const auto& name = words.front();
  if (name == kServe.name) become_server(words.subspan(1));
  for (const auto* command : kSubcommands) {
    if (command->name == name) return invoke(*command, words.subspan(1));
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
