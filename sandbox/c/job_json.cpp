#include "sandbox/c/job_json.h"

#include <algorithm>

#include "base/timeline.h"
#include "base/units.h"
#include "sandbox/c/handles.h"
#include "sandbox/model/result_json.h"

namespace thaw::c {
namespace {

// For all of a command's artifacts together, since they are held in memory and the guest sets their pace.
constexpr std::uint64_t kArtifactBytes = 256 * kMiB;
constexpr std::chrono::minutes kArtifactTime{10};

// Takes the field out, so that the usual reader does not meet it.
template <typename Value>
Value take(Json& object, const char* name, std::string_view wanted) {
  const auto found = object.find(name);
  if (found == object.end()) return {};
  try {
    auto value = found->is_null() ? Value{} : found->get<Value>();
    object.erase(found);
    return value;
  } catch (const Json::exception&) {
    throw BadInput{name, ": give ", wanted};
  }
}

std::string checked_path(std::string path) {
  if (path.empty() || path.find('\0') != std::string::npos) throw BadInput{quote(path), " is not a file's name"};
  return path;
}

// The size in the listing is the guest's word, so the limit is applied again to what comes.
std::optional<std::string> read_artifact(Sandbox& owner, const Artifact& artifact, std::uint64_t limit,
                                         const std::function<bool()>& may_go_on) {
  if (artifact.skipped || artifact.size > limit || !may_go_on()) return std::nullopt;
  std::string data;
  bool is_whole = true;
  try {
    owner.download(artifact.path, [&](std::string_view piece) {
      is_whole = (data += piece).size() <= limit && may_go_on();
      return is_whole;
    });
  } catch (const std::runtime_error&) {  // It has gone, or the VM has. The command's result stands.
    return std::nullopt;
  }
  return is_whole ? std::optional{std::move(data)} : std::nullopt;
}

}  // namespace

JobRequest parse_job(const char* json, JsonRequest base) {
  auto object = parse_json(required(json, "the request"));
  const auto files = take<Variables>(object, "files_base64", "an object from names to strings");
  const auto host_files = take<Variables>(object, "host_files", "an object from names to strings");
  const auto input = take<std::string>(object, "stdin_base64", "a string");
  const auto file_name = take<std::string>(object, "file_name", "a string");
  auto tools = take<std::vector<std::string>>(object, "tools", "a list of names");

  auto parsed = parse(dump(object).c_str(), std::move(base));
  if (!parsed.record.empty() || parsed.cache) throw BadInput{"a job takes no record or cache; thaw_run does"};
  auto& request = parsed.request;
  for (const auto& [name, data] : files) {
    request.files.push_back({.contents = from_base64(data), .guest_path = checked_path(name)});
  }
  for (const auto& [name, path] : host_files) {
    request.files.push_back({.host_path = checked_path(path), .guest_path = checked_path(name)});
  }
  request.input += from_base64(input);
  if (!file_name.empty()) {
    if (!request.command.code) throw BadInput{"file_name: there is no code to write"};
    request.command.code->file_name = checked_path(file_name);
  }
  return {std::move(request), std::move(tools)};
}

std::string result_event(Result result, Sandbox owner, const std::stop_token& stop) {
  const auto deadline = Clock::now() + kArtifactTime;
  const auto may_go_on = [&] { return !stop.stop_requested() && Clock::now() < deadline; };
  const auto each = with_defaults(owner.options().defaults).artifact_limit.value_or(0);
  auto room = kArtifactBytes;
  std::vector<std::string> contents;
  for (auto& artifact : result.artifacts) {
    const auto data = read_artifact(owner, artifact, std::min(each, room), may_go_on);
    artifact.skipped = !data;
    if (data) room -= artifact.size = data->size();
    contents.push_back(data ? base64(*data) : "");
  }
  auto json = result_to_json(result);
  for (std::size_t i = 0; i < contents.size(); ++i) {
    if (!result.artifacts[i].skipped) json["artifacts"][i]["data_base64"] = std::move(contents[i]);
  }
  return concat(R"({"result":)", dump(json), '}');
}

}  // namespace thaw::c
