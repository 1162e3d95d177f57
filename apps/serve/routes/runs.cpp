#include <array>

#include "apps/serve/description.h"
#include "apps/serve/routes/call.h"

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

Request read_request(const Launcher& launcher, const Fields& fields, Request base) {
  auto request = parse_request(dump(fields.rest()), std::move(base));
  launcher.check_limits(request.command);
  request.command.inline_artifacts = kMaxPayloadBody;
  return request;
}

// `run` runs the request with the options that it is given. The response begins only once the request is accepted.
void stream_run(const Call& call, const Command& command, const auto& run) {
  auto& exchange = call.exchange;
  std::stop_source stop;
  Clock::time_point deadline;
  const auto begin = [&] {
    // By then the guest has ended the command, so the result says that it timed out.
    deadline = Clock::now() + command.timeout.value_or(kForever) + 1s;
    exchange.begin(kJsonLines);
  };
  const RunOptions options{
      .on_output = [&](const Output& output) { exchange.write(output.json() + '\n'); },
      .stop = stop.get_token(),
      .on_start = begin,
      .on_call = [&](const std::string& tool, const ToolCall& with) { return ask_client(call, tool, with, deadline); },
      .provenance = false};
  Result result;
  try {
    const DisconnectWatcher watcher{exchange, 1s, [&](bool is_over) { is_over ? void(stop.request_stop()) : void(); }};
    result = run(options);
  } catch (const FileError& refusal) {  // Of the request's files.
    throw http::Error{400, refusal.what()};
  }
  if (call.instance && call.instance->was_stopped()) throw sandbox_gone();
  if (exchange.status() == 0) begin();
  exchange.end(concat(R"({"result":)", result.json(), "}\n"));
}

void run_in_fresh(Call& call) {
  auto& launcher = call.services.launcher;
  if (call.head().length.value_or(kMaxPayloadBody) > kMaxJsonBody) launcher.require_room();  // Before it is read.
  auto fields = call.fields(kMaxPayloadBody);
  const NetworkRestriction restriction{.only = fields.words("allow")};
  auto request = read_request(launcher, fields, launcher.base());
  launcher.check_shape(request.sandbox);
  call.take_guest_slot();
  stream_run(call, with_defaults({.timeout = request.command.timeout}, launcher.defaults()),
             [&](const RunOptions& options) { return launcher.run(std::move(request), restriction, options); });
}

void run_in_live(Call& call) {
  auto& sandbox = call.find_subject();
  const auto known = sandbox.describe();
  if (sandbox.state() == SandboxEntry::State::kPaused && !known.resumes_on_traffic && !known.has_reverted)
    throw sandbox_paused();
  call.enter(sandbox.instance());
  auto fields = call.fields(kMaxPayloadBody);
  for (const char* name : {"image", "memory", "disk", "cpus", "allow", "sudo"}) {
    if (fields.has(name)) throw http::Error{400, name, ": that is settled when the sandbox is created"};
  }
  const auto context = fields.text("context");
  auto request = read_request(call.services.launcher, fields, {});
  request.command.context = context;
  const auto slot = call.instance->take_stream();
  auto handle = call.instance->handle();
  stream_run(call, with_defaults({.timeout = request.command.timeout}, handle.options().defaults),
             [&](const RunOptions& options) { return run(handle, request, options); });
}

constexpr auto kRunRoutes = std::to_array<Route>({
    {"POST", "/v1/run", run_in_fresh, Route::Style::kLines},
    {"POST", "/v1/sandboxes/{}/run", run_in_live, Route::Style::kLines},
    {"POST", kAnswerPattern, answer},
});

}  // namespace

Routes run_routes() { return kRunRoutes; }

}  // namespace thaw::serve
