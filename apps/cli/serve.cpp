#include <unistd.h>

#include <filesystem>

#include "apps/cli/subcommands.h"
#include "base/error.h"

namespace thaw::cli {

// The server is a program of its own, so that its libraries add nothing to the start of every `thaw run`.
void become_server(Words words) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("thaw-serve").string();
  std::vector<std::string> argv{program};
  argv.insert(argv.end(), words.begin(), words.end());
  ::execv(program.c_str(), pointers_to(argv).data());
  throw BadInput{"cannot run the server, ", quote(program), ": ", describe_errno(errno), "; run scripts/setup"};
}

constexpr Subcommand kServe{.name = "serve", .summary = "serve sandboxes to E2B's clients, over HTTP"};

}  // namespace thaw::cli
