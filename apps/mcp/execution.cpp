#include "apps/mcp/execution.h"

#include <algorithm>
#include <span>

#include "base/error.h"

namespace thaw::mcp {
namespace {

constexpr std::size_t kMostImages = 8, kMostFilesNamed = 20;

std::optional<std::string> picture_of(const Display& display) {
  for (const char* mime : {"image/png", "image/jpeg"}) {
    const auto found = display.find(mime);
    if (found == display.end()) continue;
    auto text = found->second;
    std::erase(text, '\n');  // Some libraries encode in lines.
    try {
      return from_base64(text);
    } catch (const RequestError&) {  // NOLINT(bugprone-empty-catch): its plain text still shows.
    }
  }
  return std::nullopt;
}

void add_values(Answer& answer, const std::vector<Display>& displays, const Policy& policy) {
  Excerpt values{policy.text_bytes};
  std::vector<std::string> pictures;
  for (const auto& display : displays) {
    if (const auto text = display.find("text/plain"); text != display.end()) values.add(text->second + '\n');
    if (auto picture = picture_of(display)) pictures.push_back(*std::move(picture));
  }
  answer.add(values.text());
  if (pictures.size() > kMostImages) {
    answer.add(concat("[only the first ", kMostImages, " of ", pictures.size(), " pictures are shown]"));
    pictures.resize(kMostImages);
  }
  for (auto& picture : pictures) answer.add_image(std::move(picture), policy.image_bytes);
}

void add_saved_images(Answer& answer, Sandbox& sandbox, const std::vector<Artifact>& files, const Policy& policy) {
  std::size_t tried = 0;
  for (const auto& file : files) {
    if (file.skipped || !file.mime.starts_with("image/") || ++tried > kMostImages) continue;
    try {
      answer.add_image(sandbox.read_file(file.path, file.size), policy.image_bytes);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it has changed since, and is still named.
    }
  }
}

std::string name_files(const std::vector<Artifact>& files) {
  constexpr std::size_t kLongestName = 200;
  if (files.empty()) return "";
  std::string names;
  for (const auto& file : std::span{files}.first(std::min(files.size(), kMostFilesNamed))) {
    names += concat(names.empty() ? "" : ", ", printable(whole_start(file.path, kLongestName)));
  }
  if (files.size() > kMostFilesNamed) names += concat(" and ", files.size() - kMostFilesNamed, " more");
  return concat("[files written: ", names, ']');
}

std::string describe_ending(const Result& result, std::chrono::milliseconds timeout) {
  switch (result.status) {
    case Status::kExited: break;
    case Status::kSignaled: return concat("[ended by signal ", result.signal.value_or(0), ']');
    case Status::kTimeout: return concat("[stopped at its time limit of ", timeout.count(), " ms]");
    case Status::kCpuLimit: return "[stopped at its limit on CPU time]";
    case Status::kOutOfMemory: return "[ran out of memory]";
    case Status::kForbiddenSyscall: return "[stopped at a system call that the sandbox forbids]";
    case Status::kVmFailure: return concat("[the virtual machine failed: ", result.failure, ']');
  }
  return result.exit_code == 0 || result.error ? "" : concat("[exit code ", result.exit_code.value_or(0), ']');
}

std::string describe_error(const CodeError& error, std::size_t limit) {
  Excerpt excerpt{limit};
  excerpt.add(error.traceback.empty() ? concat(error.type, ": ", error.message) : error.traceback);
  return excerpt.text();
}

}  // namespace

Answer execute(Sandbox& sandbox, Command command, const Policy& policy, const std::stop_token& stop) {
  if (stop.stop_requested()) return {};
  const auto timeout = std::min({command.timeout.value_or(kForever), policy.timeout,
                                 sandbox.options().defaults.timeout.value_or(kForever)});  // A saved one has its own.
  command.timeout = timeout;
  command.list_artifacts = true;
  Excerpt out{policy.text_bytes}, err{policy.text_bytes};
  const auto keep = [&](const Output& piece) { (piece.stream == Output::Stream::kStdout ? out : err).add(piece.data); };
  const auto result =
      run(sandbox, {.command = std::move(command)}, {.on_output = keep, .keep_output = false, .stop = stop});

  Answer answer{.text = out.text(), .failed = result.shell_code() != 0 || result.error};
  if (result.results) add_values(answer, *result.results, policy);
  if (const auto text = err.text(); !text.empty()) answer.add("[stderr]\n" + text);
  if (result.error) answer.add(describe_error(*result.error, policy.text_bytes));
  // A figure that is both shown and saved comes once.
  if (answer.images.empty()) add_saved_images(answer, sandbox, result.artifacts, policy);
  answer.add(name_files(result.artifacts));
  if (result.out.truncated || result.err.truncated || result.results_truncated) answer.add("[some output was dropped]");
  answer.add(describe_ending(result, timeout));
  answer.context_lost = result.context_lost;
  if (result.context_lost) answer.add("[the interpreter has ended: its variables are lost, but files remain]");
  if (answer.text.empty()) answer.text = "[no output]";
  return answer;
}

}  // namespace thaw::mcp
