#include "apps/cli/options.h"
#include "apps/cli/report.h"
#include "base/text.h"
#include "thaw/record.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kReplayUsage = R"(usage: thaw replay [OPTION...] RECORD

Runs again what `thaw run --record RECORD` kept, and shows each difference in the result.
Exits with 0 if there is none, and with 1 if there are some.
)";

void add_replay_options(AddOption& add) {
  add_secret_option(add);
  add("file", takes("HOST"), "an input that the record does not hold; its digest must match");
  add_mount_option(add);
  add_network_options(add);
  add_jail_option(add);
  add("json", "print the differences and the new result as JSON");
}

int replay_record(const CommandLine& line) {
  const auto replayed = replay(line.subjects().front(), {.secrets = read_secrets(line),
                                                         .files = line.values("file"),
                                                         .input_fd = piped_input(),
                                                         .progress = show_step,
                                                         .require_jail = line.has("require-jail"),
                                                         .mounts = read_mounts(line),
                                                         .network = read_network(line)});
  const bool same = replayed.differences.empty();
  if (line.has("json")) {
    print_line(replayed.json());
  } else {
    if (same) print_line("The result is the same.");
    for (const auto& difference : replayed.differences) {
      print_line(
          concat(difference.field, "\n  recorded: ", difference.recorded, "\n  replayed: ", difference.replayed));
    }
  }
  return same ? 0 : 1;
}

}  // namespace

constexpr Subcommand kReplay{.name = "replay",
                             .summary = "run a record again, and show what differs",
                             .usage = kReplayUsage,
                             .examples = "  thaw run --record run.json job.py; thaw replay run.json\n",
                             .options = add_replay_options,
                             .subjects = "a record",
                             .least = 1,
                             .most = 1,
                             .run = replay_record};

}  // namespace thaw::cli
