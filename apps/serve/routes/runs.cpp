#include <array>
#include <csignal>

#include "apps/serve/routes/call.h"
#include "apps/serve/tokens.h"

// thaw's own routes: a request of `thaw batch`, answered with lines of JSON as things happen.
namespace thaw::serve {

// Whoever takes it out of the table fills it in, and then raises `answered`.
struct PendingCall {
  Event answered;
  std::string value;
  std::optional<std::string> error;
};

namespace {

using namespace std::chrono_literals;

// On the thread that reads the command.
std::string ask_client(const Call& call, const std::string& tool, const ToolCall& arguments,
                       Clock::time_point deadline) {
  const auto id = new_token();
  const auto pending = call.services.tool_calls.add(id, std::make_shared<PendingCall>());
  // The arguments are JSON on one line already.
  call.exchange.write(concat(R"({"call":{"id":")", id, R"(","tool":)", dump(tool), R"(,"args":)", arguments.args,
                             R"(,"kwargs":)", arguments.kwargs, "}}\n"));
  if (call.exchange.await(pending->answered.fd(), deadline) != http::Exchange::Woken::kReady) {
    call.services.tool_calls.remove(id);
    throw std::runtime_error{"the client has not answered"};
  }
  if (pending->error) throw std::runtime_error{*pending->error};
  return pending->value;
}

// A value may have more members than `Fields` takes, and need only be passed on.
std::optional<std::string> lone_value(std::string_view body) {
  constexpr std::string_view kStart = R"({"value":)";
  if (!body.starts_with(kStart) || !body.ends_with('}')) return std::nullopt;
  const auto value = body.substr(kStart.size(), body.size() - kStart.size() - 1);
  return Json::accept(value) ? std::optional{std::string{value}} : std::nullopt;
}

void answer(Call& call) {
  const auto body = call.exchange.read_all(kMaxPayloadBody);
  auto value = lone_value(body);
  std::optional<std::string> error;
  if (!value) {
    auto fields = Fields::parse(body);
    if (fields.rest().contains("value")) value = dump(fields.take("value").value_or(Json{}));
    error = fields.text("error");
    fields.finish();
  }
  if (!value && !error) throw http::Error{400, "give a value or an error"};
  const auto pending = call.services.tool_calls.remove(call.subject);
  if (!pending) throw http::Error{404, "no call with this id is waiting"};
  pending->value = std::move(value).value_or("");
  pending->error = std::move(error);
  pending->answered.raise();
  call.exchange.reply(204);
}

// Takes all of the fields. The tools have their names, and nothing to call yet.
Request read_request(const Launcher& launcher, Fields fields, Request base) {
  const auto files = fields.variables("files_base64");
  const auto input = fields.text("stdin_base64"), file_name = fields.text("file_name");
  const auto tools = fields.words("tools");
  if (input && fields.has("stdin")) throw http::Error{400, "there are both stdin and stdin_base64; give one of them"};
  auto request = parse_request(dump(fields.rest()), std::move(base));
  auto& command = request.command;
  if (!command.code && command.argv.empty()) throw http::Error{400, "there is nothing to run; give code or a command"};
  launcher.check_limits(command);

  for (const auto& [name, data] : files) {
    if (name.empty() || name.ends_with('/'))
      throw http::Error{400, "files_base64: ", quote(name), " is not a file's name"};
    request.files.push_back({.contents = from_base64(data), .guest_path = name});
  }
  if (input) request.input = from_base64(*input);
  if (file_name && !command.code) throw http::Error{400, "file_name: there is no code to have it"};
  if (file_name && command.code) command.code->file_name = *file_name;
  for (const auto& name : tools.value_or(std::vector<std::string>{})) command.tools.try_emplace(name);
  command.has_input = !request.input.empty();
  command.list_artifacts = true;
  return request;
}

// An artifact that cannot be read, or that there is no more room for, is marked as skipped.
Json result_json(const RunningSandbox& machine, const Command& command, Result result) {
  std::vector<std::string> contents;
  std::uint64_t room = kMaxPayloadBody;
  for (auto& artifact : result.artifacts) {
    auto& data = contents.emplace_back();
    try {
      if (!artifact.skipped) data = machine.handle(command).read_file(artifact.path, std::min(room, artifact.size));
      room -= data.size();
    } catch (const std::runtime_error&) {
      artifact.skipped = true;
    }
  }
  auto json = Json::parse(result.json());
  for (std::size_t i = 0; i < contents.size(); ++i) {
    if (!result.artifacts[i].skipped) json["artifacts"][i]["data_base64"] = base64(contents[i]);
  }
  return {{"result", std::move(json)}};
}

Result wait_for(const Call& call, Process& process, const Request& request) {
  auto& exchange = call.exchange;
  const DisconnectWatcher watcher{exchange, 1s, [&](bool is_over) {
                                    if (is_over) call.sandbox ? process.stop() : call.machine->end();
                                  }};
  std::jthread feeder;
  if (request.command.has_input) {
    feeder = std::jthread{[&] {
      process.write(request.input);
      process.close_input();
    }};
  }
  try {
    return process.collect([&](const Output& output) {
      const auto* stream = output.stream == Output::Stream::kStdout ? "stdout" : "stderr";
      exchange.write(concat("{\"", stream, "_base64\":\"", base64(output.data), "\"}\n"));
    });
  } catch (const std::exception&) {
    process.signal(SIGKILL);  // For the feeder's sake.
    throw;
  }
}

// Returns the last line.
std::string run(const Call& call, Request request) {
  auto& command = request.command;
  const auto slot = call.machine->take_stream();
  try {
    if (!request.files.empty()) copy_inputs(call.machine->handle(), request);
  } catch (const std::system_error& error) {
    throw http::Error{400, error.what()};
  }
  // By then the guest has ended the command, so the result says that it timed out.
  const auto deadline =
      Clock::now() + with_defaults(command, call.machine->options().defaults).timeout.value_or(kForever) + 1s;
  for (auto& [name, tool] : command.tools) {
    tool = [&call, deadline, own = name](const ToolCall& arguments) {
      return ask_client(call, own, arguments, deadline);
    };
  }
  auto process = call.machine->handle().start(command);
  call.exchange.begin(kJsonLines);
  auto result = wait_for(call, process, request);
  if (call.machine->has_ended()) throw sandbox_gone();
  return dump(result_json(*call.machine, command, std::move(result))) + '\n';
}

void run_in_fresh(Call& call) {
  auto& launcher = call.services.launcher;
  auto fields = call.fields(kMaxPayloadBody);
  const NetworkRestriction restriction{.only = fields.words("allow")};
  auto request = read_request(launcher, std::move(fields), launcher.base());
  launcher.check_shape(request.sandbox);
  request.sandbox.workload = workload_of(request.command);
  call.enter(launcher.start(request.sandbox, restriction));
  const auto last_line = run(call, std::move(request));
  call.machine->end();  // First, so that the client finds its slot free.
  call.exchange.end(last_line);
}

void run_in_live(Call& call) {
  auto fields = call.fields(kMaxPayloadBody);
  for (const char* name : {"image", "memory", "disk", "cpus", "allow"}) {
    if (fields.has(name)) throw http::Error{400, name, ": that is settled when the sandbox is created"};
  }
  const auto context = fields.text("context");
  auto request = read_request(call.services.launcher, std::move(fields), {});
  request.command.context = context;
  auto& sandbox = call.find_subject();
  if (sandbox.state() == SandboxEntry::State::kPaused && !sandbox.describe().resumes_on_traffic) throw sandbox_paused();
  call.enter(sandbox.machine());
  call.exchange.end(run(call, std::move(request)));
}

constexpr auto kRunRoutes = std::to_array<Route>({
    {"POST", "/v1/run", run_in_fresh, Route::Style::kLines},
    {"POST", "/v1/sandboxes/{}/run", run_in_live, Route::Style::kLines},
    {"POST", kAnswerPattern, answer},
});

}  // namespace

Routes run_routes() { return kRunRoutes; }

}  // namespace thaw::serve
