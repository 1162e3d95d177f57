#include <algorithm>
#include <array>
#include <csignal>

#include "apps/serve/cells.h"
#include "apps/serve/description.h"
#include "apps/serve/routes/call.h"

// E2B's code interpreter.
namespace thaw::serve {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxContexts = 64;

Language read_language(const std::optional<std::string>& name) {
  const auto spelled = lower_case(name.value_or("python"));
  if (spelled == "python") return Language::kPython;
  if (spelled == "javascript" || spelled == "js") return Language::kJavaScript;
  if (spelled == "bash") return Language::kBash;
  throw http::Error{400, "thaw does not support the language ", quote(spelled), "; give python, javascript or bash"};
}

std::string name_of(Language language) {
  return language == Language::kJavaScript ? "javascript" : std::string{language_name(language)};
}

Json context_json(const ContextInfo& context) {
  return {{"id", context.id}, {"language", name_of(context.language)}, {"cwd", context.workdir}};
}

// `use` gets the sandbox's contexts, which always have Python's default one, under a lock.
auto with_contexts(const Call& call, const auto& use) {
  const ContextInfo usual{.id = "python", .workdir = GuestUser{call}.path("")};
  return call.sandbox->with_description([&](Description& own) {
    auto& contexts = own.contents.contexts;
    if (std::ranges::count(contexts, usual.id, &ContextInfo::id) == 0) contexts.insert(contexts.begin(), usual);
    return use(contexts);
  });
}

ContextInfo& find_in(std::vector<ContextInfo>& contexts, const std::string& id) {
  const auto found = std::ranges::find(contexts, id, &ContextInfo::id);
  if (found == contexts.end()) throw http::Error{404, "the context ", quote(id), " was not found"};
  return *found;
}

ContextInfo find_context(const Call& call, const std::string& id) {
  return with_contexts(call, [&](auto& contexts) { return find_in(contexts, id); });
}

ContextInfo add_context(const Call& call, const ContextInfo& context) {
  return with_contexts(call, [&](auto& contexts) {
    if (std::ranges::count(contexts, context.id, &ContextInfo::id) != 0) return find_in(contexts, context.id);
    if (contexts.size() >= kMaxContexts) throw http::Error{429, "a sandbox can have up to ", kMaxContexts, " contexts"};
    return contexts.emplace_back(context);
  });
}

// The clients' timeout is only a disconnect.
Process start_cell(const Call& call, const ContextInfo& context, std::string source,
                   std::chrono::milliseconds timeout = kForever) {
  return call.instance->handle().start(
      {.code = Code{std::move(source), context.language},
       .context = context.id == name_of(context.language) ? "default" : context.id,
       .workdir = context.workdir,
       .timeout = std::min(timeout, call.instance->options().defaults.timeout.value_or(kForever))});
}

// A cell of our own, which ends with its request.
Outcome wait_for(const Call& call, Process& cell) {
  const DisconnectWatcher watcher{call.exchange, 1s, [&](bool is_over) { is_over ? cell.stop() : void(); }};
  return cell.wait();
}

std::shared_ptr<Interpreter> interpreter_of(const Call& call, const ContextInfo& context) {
  return call.instance->interpreters.add(context.id, std::make_shared<Interpreter>());
}

Result stream_cell(http::Exchange& exchange, Process cell, const Interpreter& interpreter) {
  std::mutex mutex;
  std::array streams{LineGatherer{"stdout"}, LineGatherer{"stderr"}};
  const auto send = [&](const auto& make) {
    const std::lock_guard lock{mutex};
    exchange.write(make());
  };
  const DisconnectWatcher watcher{exchange, 100ms, [&](bool is_over) {
                                    if (interpreter.waiting_to_end != 0) return cell.signal(SIGKILL);
                                    if (is_over) return cell.stop();
                                    send([&] { return streams[0].tick() + streams[1].tick(); });
                                  }};
  auto result = cell.stream([&](const Output& output) {
    send([&] { return streams.at(static_cast<std::size_t>(output.stream)).add(output.data); });
  });
  send([&] { return streams[0].finish() + streams[1].finish(); });
  return result;
}

void execute(Call& call) {
  auto& exchange = call.exchange;
  auto fields = call.fields(kMaxPayloadBody);
  auto source = fields.required_text("code");
  const auto id = fields.text("context_id"), language_given = fields.text("language");
  const auto variables = fields.variables("env_vars");
  fields.finish();
  if (id && language_given) throw http::Error{400, "there are both context_id and language; give one of them"};
  const auto language = read_language(language_given);
  const auto context =
      id ? find_context(call, *id) : add_context(call, {name_of(language), language, GuestUser{call}.path("")});
  const auto setting = variables.empty() ? "" : source_to_set(context.language, variables);

  const auto slot = call.instance->take_stream();
  const auto interpreter = interpreter_of(call, context);
  std::unique_lock turn{interpreter->turn, std::try_to_lock};
  if (!turn) {
    exchange.begin(kJsonLines);  // A client waits only so long for the headers.
    turn.lock();
  }
  if (exchange.await(-1, {}) == http::Exchange::Woken::kHungUp) return exchange.cut();  // While it waited for its turn.
  const auto count = with_contexts(call, [&](auto& contexts) { return ++find_in(contexts, context.id).cells; });
  if (!setting.empty()) {
    auto setter = start_cell(call, context, setting);
    if (wait_for(call, setter).shell_code() != 0)
      throw http::Error{400, "env_vars: the interpreter would not take them"};
  }
  auto cell = start_cell(call, context, std::move(source));
  if (exchange.status() == 0) exchange.begin(kJsonLines);
  exchange.write(count_message(count));
  const auto result = stream_cell(exchange, std::move(cell), *interpreter);
  if (result.status == Status::kVmFailure) throw http::Error{502, "the sandbox has failed: ", result.failure};
  if (!setting.empty() && !result.context_lost)
    start_cell(call, context, source_to_restore(context.language, variables), 1min).wait();
  exchange.end(closing_messages(result));
}

void create_context(Call& call) {
  auto fields = call.fields();
  const GuestUser user{call};
  const ContextInfo context{new_id(), read_language(fields.text("language")),
                            user.path(fields.text("cwd").value_or(""))};
  fields.finish();
  if (!user.guest().is_folder(context.workdir + '/'))
    throw http::Error{400, "cwd: there is no folder ", quote(context.workdir)};
  call.reply(200, context_json(add_context(call, context)));
}

void list_contexts(Call& call) {
  auto listed = Json::array();
  for (const auto& context : with_contexts(call, [](auto& contexts) { return contexts; }))
    listed.push_back(context_json(context));
  call.reply(200, listed);
}

// The next cell in that context would start a new one. `then` comes before any can.
void end_interpreter(const Call& call, const auto& then) {
  const auto context = find_context(call, call.subject);
  const auto interpreter = interpreter_of(call, context);
  ++interpreter->waiting_to_end;
  const std::lock_guard turn{interpreter->turn};
  --interpreter->waiting_to_end;
  auto cell = start_cell(call, context, source_to_exit(context.language), 3s);
  if (!wait_for(call, cell).context_lost) {
    // A cell from before a pause or a fork has its turn, and no request that could end it.
    if (const int pid = cell.pid(); pid > 1) call.signal_as_root(pid, SIGKILL);
    auto again = start_cell(call, context, source_to_exit(context.language), 1min);
    if (!wait_for(call, again).context_lost) throw http::Error{409, "the interpreter would not end"};
  }
  with_contexts(call, then);
}

void restart(Call& call) {
  end_interpreter(call, [&](auto& contexts) { find_in(contexts, call.subject).cells = 0; });
  call.exchange.reply(204);
}

void remove_context(Call& call) {
  end_interpreter(call, [&](auto& contexts) {
    std::erase_if(contexts, [&](const auto& each) { return each.id == call.subject; });
  });
  call.instance->interpreters.remove(call.subject);
  call.exchange.reply(204);
}

constexpr auto kCellRoutes = std::to_array<Route>({{"POST", "/execute", execute}});
constexpr auto kContextRoutes = std::to_array<Route>({
    {"POST", "/contexts", create_context},
    {"GET", "/contexts", list_contexts},
    {"POST", "/contexts/{}/restart", restart},
    {"DELETE", "/contexts/{}", remove_context},
});

}  // namespace

Routes cell_routes() { return kCellRoutes; }
Routes context_routes() { return kContextRoutes; }

}  // namespace thaw::serve
