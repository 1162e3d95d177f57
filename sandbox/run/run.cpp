#include <algorithm>
#include <csignal>
#include <stop_token>

#include "base/units.h"
#include "sandbox/model/command.h"
#include "sandbox/run/feeder.h"
#include "sandbox/run/record_file.h"
#include "sandbox/run/result_cache.h"
#include "thaw/pool.h"
#include "thaw/record.h"
#include "thaw/request.h"

// The one way from a request to its result, for every front end.
//
//   check --> look in the cache --> take a sandbox --> copy the files in --> start --> read to the end --> record
//
// All of it happens on the caller's thread, callbacks and tools included. Input that the command may not take at once
// is fed by a second thread, and a request to stop starts a third.
namespace thaw {
namespace {

constexpr std::size_t kMaxCachedInput = 64 * kMiB;

// One request on its way to a result.
class Run {
 public:
  // `sandbox` need not exist yet.
  Run(const Request& request, const RunOptions& options, const SandboxOptions& sandbox)
      : request_{request},
        options_{options},
        input_fd_{may_have_input(options.input_fd) ? options.input_fd : -1},
        input_{request.input},
        command_{request.command} {
    if (!command_.code && command_.argv.empty()) throw RequestError{"there is nothing to run; give code or a command"};
    for (auto& [name, tool] : command_.tools) {
      if (!tool && options.on_call) tool = std::bind_front(options.on_call, name);
    }
    check_defaults(command_);
    check_host_paths(request);
    if (is_recorded() || options.cache) command_.list_artifacts = true;
    if (!(options.keep_output && options.provenance) && !is_recorded() && !options.cache) return;

    auto& recipe = recipe_.emplace(Recipe{.sandbox = sandbox, .command = with_defaults(command_, sandbox.defaults)});
    if (is_recorded()) check_recordable(recipe);
    if (is_recorded()) outputs_.emplace(recipe.command.secrets);
    recipe.inputs = examine_inputs(request.files, recipe.command.secrets, is_recorded() ? kMaxEmbeddedBytes : 0);
  }

  // Also decides whether this run's result is to be cached.
  std::optional<Result> look_up() {
    if (!options_.cache || !recipe_) return std::nullopt;
    auto& recipe = *recipe_;
    if (!recipe.command.secrets.empty() || !recipe.command.tools.empty() || !recipe.sandbox.from.empty())
      return std::nullopt;
    if (!recipe.sandbox.mounts.empty() || recipe.sandbox.network.value_or(Network{}) != Network{}) return std::nullopt;
    recipe.image = image_digest(recipe.sandbox);
    const ResultCache cache{recipe.sandbox.locations, *options_.cache};
    if (!read_all_input()) return std::nullopt;
    cache_ = cache;
    if (!command_.out.empty() || is_recorded()) return std::nullopt;  // Both need the artifacts' contents.

    auto transcript = start_transcript(recipe);
    transcript.add(input_);
    recipe.input_digest = Transcript{transcript}.finish();
    auto result = cache.find(cache_key(recipe));
    if (!result || needs_contents(*result)) return std::nullopt;
    pass_on({Output::Stream::kStdout, result->out.data});
    pass_on({Output::Stream::kStderr, result->err.data});
    if (result->record) recipe.jail = result->record->jail;
    account_for(*result, recipe, transcript);
    return hand_over(std::move(*result));
  }

  Result execute(Sandbox& sandbox, const std::vector<Phase>& restore) {
    if (request_.sandbox.require_jail) sandbox.require_jail();
    std::optional<Transcript> transcript;
    if (recipe_) {
      recipe_->jail = jail_of(sandbox);
      // A saved sandbox has a shape and defaults of its own.
      recipe_->sandbox = sandbox.options();
      recipe_->sandbox.network = sandbox.network();
      recipe_->image = sandbox.image_digest();
      recipe_->command = with_defaults(command_, sandbox.options().defaults);
      transcript = start_transcript(*recipe_);
    }
    auto result = run_command(sandbox, transcript ? &*transcript : nullptr);
    if (outputs_ && recipe_) digests_ = outputs_->finish(sandbox, recipe_->command, result);
    if (copying_in_ && !result.phases.empty()) result.phases.insert(result.phases.begin(), *copying_in_);
    result.phases.insert(result.phases.begin(), restore.begin(), restore.end());
    if (recipe_ && transcript) account_for(result, *recipe_, *transcript);
    return hand_over(std::move(result));
  }

 private:
  bool is_recorded() const { return !options_.record.empty(); }

  // The cache holds no artifact's contents.
  bool needs_contents(const Result& result) const {
    return command_.inline_artifacts != 0 && !result.artifacts.empty();
  }

  void check_recordable(const Recipe& recipe) const {
    if (!recipe.sandbox.from.empty())
      throw RequestError{"`record`: a record cannot hold a saved sandbox; leave out `from`"};
    if (!recipe.command.tools.empty() || recipe.command.terminal) {
      throw RequestError{"a record cannot hold tools or a terminal; leave them out"};
    }
    check_record_path(options_.record);
  }

  Transcript start_transcript(const Recipe& recipe) const {
    return {recipe.command.secrets, is_recorded() ? kMaxEmbeddedBytes : 0};
  }

  // Returns false if there is too much. The rest is then still to be forwarded.
  bool read_all_input() {
    if (input_fd_ < 0) return true;
    const Event never;
    std::vector<char> buffer(64 * kKiB);
    read_ahead_ = request_.input;
    while (input_fd_ >= 0 && read_ahead_.size() <= kMaxCachedInput) {
      const auto count = read_input(input_fd_, buffer, never);
      read_ahead_.append(buffer.data(), count);
      if (count == 0) input_fd_ = -1;
    }
    input_ = read_ahead_;
    return input_fd_ < 0;
  }

  // A file that was edited between its digest and its copy would file the result under the wrong request.
  bool inputs_are_unchanged() const {
    return recipe_ &&
           std::ranges::equal(examine_inputs(request_.files, {}), recipe_->inputs, {}, &Input::digest, &Input::digest);
  }

  void pass_on(const Output& output) {
    if (outputs_) outputs_->add(output);
    if (options_.on_output && !output.data.empty()) options_.on_output(output);
  }

  Process start(Sandbox& sandbox) {
    const auto begun = Clock::now();
    copy_inputs(sandbox, request_);
    if (!request_.files.empty()) copying_in_ = {"files in", begun, Clock::now()};
    if (cache_ && !inputs_are_unchanged()) cache_.reset();
    command_.has_input = !input_.empty() || input_fd_ >= 0;
    return sandbox.start(command_);
  }

  Result run_command(Sandbox& sandbox, Transcript* transcript) {
    if (options_.stop.stop_requested()) return {{.status = Status::kSignaled, .signal = SIGKILL}};
    std::optional<Process> process;
    try {
      process.emplace(start(sandbox));
    } catch (const GuestError& error) {  // The VM has ended while files were written to it.
      const auto secrets = with_defaults(command_, sandbox.options().defaults).secrets;
      return {{.status = Status::kVmFailure, .failure = hide_secrets(error.what(), secrets)}};
    }
    const std::stop_callback on_stop{options_.stop, [this, &running = *process] {
                                       running.stop(options_.stop_signal ? options_.stop_signal() : SIGKILL);
                                     }};
    if (options_.on_start) options_.on_start();
    std::optional<Feeder> feeder;
    if (command_.has_input) feeder.emplace(*process, input_, input_fd_, transcript);
    const OutputHandler handler = [this](const Output& output) { pass_on(output); };
    auto result = recipe_ || options_.keep_output ? process->collect(handler) : process->stream(handler);
    if (feeder) feeder->finish();
    return result;
  }

  void account_for(Result& result, Recipe& recipe, Transcript& transcript) const {
    recipe.input_digest = transcript.finish();
    result.record = provenance_of(recipe);
    // Without a limit, `on_output` has had more than the result holds, and a hit could not give that again.
    const bool has_limit = recipe.command.output_limit.has_value();
    const bool is_partial = !has_limit && (result.out.truncated || result.err.truncated);
    if (cache_ && !result.cached && !is_partial && !needs_contents(result) && command_.out.empty() &&
        !options_.stop.stop_requested())
      cache_->keep(cache_key(recipe), result);
    if (is_recorded()) {
      write_record(options_.record, {.recipe = std::move(recipe),
                                     .input = transcript.text(),
                                     .input_size = transcript.size(),
                                     .result = result,
                                     .digests = digests_});
    }
    if (options_.keep_output) return;
    result.out = {.truncated = has_limit && result.out.truncated};
    result.err = {.truncated = has_limit && result.err.truncated};
  }

  Result hand_over(Result result) const {
    if (options_.on_result) options_.on_result(result);
    return result;
  }

  const Request& request_;
  const RunOptions& options_;
  int input_fd_;
  std::string read_ahead_;
  std::string_view input_;  // The request's, or `read_ahead_`.
  Command command_;
  std::optional<Recipe> recipe_;  // Only if the result is kept, recorded or cached.
  std::optional<ResultCache> cache_;
  std::optional<OutputDigests> outputs_;  // For a record.
  Digests digests_;
  std::optional<Phase> copying_in_;
};

}  // namespace

std::string create_live(const Request& request, const Expiry& expiry) {
  check_host_paths(request);
  const LiveSandboxes live{request.sandbox.locations};
  auto id = live.create(request.sandbox, expiry);
  try {
    if (!request.files.empty()) copy_inputs(live.attach(id), request);
  } catch (const std::exception&) {
    live.remove(id);
    throw;
  }
  return id;
}

std::string hide_secrets(std::string message, const Variables& secrets) {
  Variables forms;
  for (const auto& [name, value] : secrets) {
    forms[name] = value;
    forms[name + '='] = printable(value);
  }
  return mask(std::move(message), forms);
}

Result run(const Request& request, const RunOptions& options) {
  auto wanted = request.sandbox;
  wanted.workload = workload_of(request.command);
  // A relative one starts where this command does.
  for (auto& mount : wanted.mounts) {
    if (!mount.guest_path.empty())
      mount.guest_path = UserAndDir{merge_defaults(request.command, wanted.defaults)}.path_of(mount.guest_path);
  }
  Run attempt{request, options, wanted};
  if (auto cached = attempt.look_up()) return std::move(*cached);
  if (options.pool != nullptr) {
    auto lease = options.pool->take(wanted);
    return attempt.execute(*lease, {});
  }
  Sandbox sandbox{wanted};
  return attempt.execute(sandbox, sandbox.phases());
}

Result run(Sandbox& sandbox, const Request& request, const RunOptions& options) {
  if (options.cache || !options.record.empty()) {
    throw RequestError{"only a run in a fresh sandbox can be cached or recorded"};
  }
  return Run{request, options, sandbox.options()}.execute(sandbox, {});
}

Result Sandbox::run(Command command, std::string_view input) {
  return thaw::run(*this, {.command = std::move(command), .input = std::string{input}}, {.provenance = false});
}

Result Sandbox::eval(std::string source, Language language) {
  return run({.code = Code{std::move(source), language}, .context = "default"});
}

}  // namespace thaw
