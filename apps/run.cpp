#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "apps/run_request.h"
#include "apps/subcommands.h"
#include "base/error.h"
#include "base/io.h"
#include "base/units.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kUsage = R"(usage: thaw run [OPTION...] FILE [ARG...]
       thaw run [OPTION...] -c CODE
       thaw run [OPTION...] -- COMMAND [ARG...]

Runs a script, a piece of code or a command in a fresh virtual machine.
Exits with its code; with 124 after a timeout, and 125 if thaw itself fails.
)";

// Knowing that /dev/null is empty saves a thread and a frame.
bool may_have_input() {
  struct stat status{};
  const bool is_null =
      ::fstat(STDIN_FILENO, &status) == 0 && S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 3);
  return !is_null && ::isatty(STDIN_FILENO) == 0;
}

void forward_input(Process& process) {
  std::array<char, 64 * kKiB> buffer;  // NOLINT(*-member-init): filled by each read.
  try {
    while (const auto count = read_some(STDIN_FILENO, buffer)) {
      if (!process.write({buffer.data(), count})) return;
    }
  } catch (const std::system_error& error) {
    // `nohup` leaves standard input open for writing only.
    if (error.code().value() != EBADF) say(concat("cannot read standard input: ", error.code().message()));
  }
  process.close_input();
}

void print(int stream, std::string_view data) {
  try {
    write_all(stream, data);
  } catch (const std::system_error& error) {
    throw std::system_error{error.code(), "cannot write the output"};
  }
}

Outcome print_result(Process& process) {
  auto result = process.collect();
  print(STDOUT_FILENO, result.json() + '\n');
  return result;  // NOLINT(*-slicing): the output is dealt with.
}

Outcome stream_output(Process& process) {
  while (const auto output = process.read()) {
    print(output->stream == Output::Stream::kStdout ? STDOUT_FILENO : STDERR_FILENO, output->data);
  }
  const auto outcome = process.wait();
  if (outcome.status == Status::kTimeout) say("the command ran out of time; --timeout allows more");
  if (outcome.status == Status::kOutOfMemory) say("the command ran out of memory; --memory allows more");
  return outcome;
}

void write_trace(int file, std::vector<Phase> phases, const Outcome& outcome) {
  phases.insert(phases.end(), outcome.phases.begin(), outcome.phases.end());
  print(file, trace_json(phases) + '\n');
}

int attend(const Sandbox& sandbox, Process& process, const RunRequest& request) {
  try {
    const auto outcome = request.json ? print_result(process) : stream_output(process);
    if (request.trace) write_trace(request.trace.get(), sandbox.phases(), outcome);
    if (outcome.status == Status::kVmFailure) say("the virtual machine failed: " + outcome.failure);
    return outcome.shell_code();
  } catch (const std::exception& error) {
    say(error.what());
    return kFailed;
  }
}

}  // namespace

int run(Words words) {
  const auto options = run_options();
  const CommandLine line{"thaw run", options, words};
  if (line.has("help")) {
    print_help(kUsage, options);
    return 0;
  }
  auto request = parse_run(line);
  request.command.has_input = may_have_input();
  request.sandbox.progress = [](std::string_view step) {
    if (::isatty(STDERR_FILENO) != 0) say(step);
  };

  Sandbox sandbox{request.sandbox};
  if (request.script) sandbox.write_file(request.script->name, request.script->source, 0755);
  auto process = sandbox.start(request.command);
  if (request.command.has_input) std::thread{forward_input, std::ref(process)}.detach();
  // The answer does not wait for the VM's teardown, nor for standard input. The monitor ends when our sockets close.
  ::_exit(attend(sandbox, process, request));
}

}  // namespace thaw::cli
