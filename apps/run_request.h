#pragma once

#include <optional>
#include <string>

#include "apps/command_line.h"
#include "base/unique_fd.h"
#include "thaw/sandbox.h"

namespace thaw::cli {

// What a `thaw run` command line asks for.
struct RunRequest {
  struct Script {
    std::string name, source;
  };

  SandboxOptions sandbox;
  Command command;
  std::optional<Script> script;  // To be copied into the working folder first.
  bool json = false;
  UniqueFd trace;  // Optional.
};

po::options_description run_options();

// Reads the script, if there is one. Throws BadInput.
RunRequest parse_run(const CommandLine& line);

}  // namespace thaw::cli
