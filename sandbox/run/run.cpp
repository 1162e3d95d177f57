#include "sandbox/run/run.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "sandbox/model/command.h"
#include "sandbox/run/feeder.h"
#include "sandbox/run/record_file.h"
#include "sandbox/run/result_cache.h"
#include "sandbox/run/stopper.h"
#include "thaw/pool.h"
#include "thaw/record.h"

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
    if (!command_.code && command_.argv.empty()) throw BadInput{"there is nothing to run; give code or a command"};
    check_defaults(command_);
    check_host_paths(request);
    if (is_recorded() || options.cache) command_.list_artifacts = true;
    if (!options.keep_output && !is_recorded() && !options.cache) return;

    auto& recipe = recipe_.emplace(Recipe{.sandbox = sandbox, .command = with_defaults(command_, sandbox.defaults)});
    if (is_recorded()) check_recordable(recipe);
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
    // The cache has no artifacts' contents.
    if (!command_.out.empty()) return std::nullopt;

    auto transcript = start_transcript(recipe);
    transcript.add(input_);
    recipe.input_digest = Transcript{transcript}.finish();
    auto result = cache.find(provenance_of(recipe).request);
    if (!result) return std::nullopt;
    pass_on({Output::Stream::kStdout, result->out.data});
    pass_on({Output::Stream::kStderr, result->err.data});
    if (result->record) recipe.jail = result->record->jail;
    account_for(*result, recipe, transcript);
    return hand_over(std::move(*result));
  }

  Result execute(Sandbox& sandbox, const std::vector<Phase>& restore, const std::stop_token& stop = {}) {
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
    auto result = run_command(sandbox, transcript ? &*transcript : nullptr, stop);
    result.phases.insert(result.phases.begin(), restore.begin(), restore.end());
    if (recipe_ && transcript) account_for(result, *recipe_, *transcript);
    return hand_over(std::move(result));
  }

 private:
  bool is_recorded() const { return !options_.record.empty(); }

  void check_recordable(const Recipe& recipe) const {
    if (!recipe.sandbox.from.empty())
      throw BadInput{"--record: a record cannot hold a saved sandbox; leave out --from"};
    if (!recipe.command.tools.empty() || recipe.command.terminal) {
      throw BadInput{"a record cannot hold tools or a terminal; leave them out"};
    }
    check_replaceable(options_.record);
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

  void pass_on(const Output& output) const {
    if (options_.on_output && !output.data.empty()) options_.on_output(output);
  }

  Process start(Sandbox& sandbox) {
    copy_inputs(sandbox, request_);
    if (cache_ && !inputs_are_unchanged()) cache_.reset();
    command_.has_input = !input_.empty() || input_fd_ >= 0;
    return sandbox.start(command_);
  }

  Result run_command(Sandbox& sandbox, Transcript* transcript, const std::stop_token& stop) {
    std::optional<Process> process;
    try {
      process.emplace(start(sandbox));
    } catch (const BadInput&) {
      throw;
    } catch (const std::system_error&) {
      throw;
    } catch (const std::runtime_error& error) {  // The VM has ended while files were written to it.
      const auto secrets = with_defaults(command_, sandbox.options().defaults).secrets;
      return {{.status = Status::kVmFailure, .failure = hide_secrets(error.what(), secrets)}};
    }
    Stopper stopper{*process, command_.context.has_value(), stop};
    std::optional<Feeder> feeder;
    if (command_.has_input) feeder.emplace(*process, input_, input_fd_, transcript);
    const OutputHandler handler = [this](const Output& output) { pass_on(output); };
    auto result = recipe_ ? process->collect(handler) : process->stream(handler);
    if (feeder) feeder->finish();
    return result;
  }

  void account_for(Result& result, Recipe& recipe, Transcript& transcript) const {
    recipe.input_digest = transcript.finish();
    auto& provenance = result.record.emplace(provenance_of(recipe));
    // Without a limit, `on_output` has had more than the result holds, and a hit could not give that again.
    const bool has_limit = recipe.command.output_limit.has_value();
    const bool is_partial = !has_limit && (result.out.truncated || result.err.truncated);
    if (cache_ && !result.cached && !is_partial) cache_->keep(provenance.request, result);
    if (is_recorded()) {
      write_record(
          options_.record,
          {.recipe = std::move(recipe), .input = transcript.text(), .input_size = transcript.size(), .result = result});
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
};

auto acquire(const auto& make) {
  try {
    return make();
  } catch (const std::runtime_error& error) {
    throw NoSandbox{error};
  }
}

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
  auto shape = request.sandbox;
  shape.workload = workload_of(request.command);
  // A relative one starts where this command does.
  for (auto& mount : shape.mounts) {
    if (!mount.guest_path.empty())
      mount.guest_path = UserAndDir{merge_defaults(request.command, shape.defaults)}.path_of(mount.guest_path);
  }
  Run attempt{request, options, shape};
  if (auto cached = attempt.look_up()) return std::move(*cached);
  if (options.pool != nullptr) {
    auto lease = acquire([&] { return options.pool->take(shape); });
    return attempt.execute(*lease, {});
  }
  auto sandbox = acquire([&] { return Sandbox{shape}; });
  return attempt.execute(sandbox, sandbox.phases());
}

Result run(Sandbox& sandbox, const Request& request, const RunOptions& options) {
  return run_until({}, sandbox, request, options);
}

Result run_until(const std::stop_token& stop, Sandbox& sandbox, const Request& request, const RunOptions& options) {
  if (options.cache || !options.record.empty()) {
    throw BadInput{"only a run in a fresh sandbox can be cached or recorded"};
  }
  return Run{request, options, sandbox.options()}.execute(sandbox, {}, stop);
}

}  // namespace thaw
