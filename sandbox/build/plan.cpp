#include "sandbox/build/plan.h"

#include <charconv>
#include <filesystem>

#include "sandbox/model/command.h"
#include "sandbox/model/masker.h"
#include "sandbox/store/sums.h"

namespace thaw::images {
namespace {

using Kind = Instruction::Kind;

std::pair<std::string, std::optional<std::string>> split_assignment(const std::string& word) {
  const auto equals = word.find('=');
  if (equals == 0 || word.empty()) throw RequestError{quote(word), " has no name"};
  return {word.substr(0, equals), equals == std::string::npos ? std::nullopt : std::optional{word.substr(equals + 1)}};
}

std::uint32_t parse_mode(const std::string& text) {
  std::uint32_t mode = 0;
  const auto* end = text.data() + text.size();
  if (text.empty() || std::from_chars(text.data(), end, mode, 8).ptr != end || text.size() > 5 || mode > ALLPERMS) {
    throw RequestError{"--chmod: ", quote(text), " is no octal mode"};
  }
  return mode;
}

// The arguments of one scope: before FROM, or after it.
class Arguments {
 public:
  Arguments(const Variables& given, Variables outer) : given_{given}, outer_{std::move(outer)} {}

  void declare(const Instruction& instruction, const Variables& visible) {
    for (const auto& word : expand_words(instruction.rest, visible)) {
      const auto [name, usual] = split_assignment(word);
      if (given_.contains(name)) {
        values[name] = given_.at(name);
      } else if (usual || outer_.contains(name)) {
        values[name] = usual ? *usual : outer_.at(name);
      }
    }
  }

  Variables values;

 private:
  const Variables& given_;
  Variables outer_;
};

Variables outer_arguments(const std::vector<Instruction>& instructions, const Variables& given) {
  Arguments outer{given, {}};
  outer.values = {{"TARGETPLATFORM", "linux/amd64"},
                  {"TARGETOS", "linux"},
                  {"TARGETARCH", "amd64"},
                  {"BUILDPLATFORM", "linux/amd64"}};
  for (const auto& instruction : instructions) {
    if (instruction.kind == Kind::kFrom) break;
    with_context(instruction.place, [&] { outer.declare(instruction, outer.values); });
  }
  return outer.values;
}

class Planner {
 public:
  Planner(Arguments scope, ImageSettings base, const Context& context)
      : plan{.settings = std::move(base)}, arguments{std::move(scope)}, context_{context} {}

  void follow(const Instruction& instruction) {
    auto& settings = plan.settings;
    switch (instruction.kind) {
      case Kind::kArg: return arguments.declare(instruction, visible());
      case Kind::kEnv: return set_variables(instruction.rest);
      case Kind::kUser: settings.user = expand_whole(instruction.rest, visible()); return;
      case Kind::kWorkdir:
        settings.workdir = whole_path(expand_whole(instruction.rest, visible()));
        if (settings.workdir.size() > 1 && settings.workdir.ends_with('/')) settings.workdir.pop_back();
        add_step(instruction);
        return;
      case Kind::kCopy: return add_copy(add_step(instruction));
      case Kind::kRun: return add_run(add_step(instruction));
      case Kind::kFrom: return;
    }
  }

  Plan plan;
  Arguments arguments;

 private:
  Variables visible() const {
    auto variables = plan.settings.env;
    variables.insert(arguments.values.begin(), arguments.values.end());
    variables.try_emplace("PATH", kUsualPath);
    return variables;
  }

  std::string whole_path(const std::string& path) const {
    return (std::filesystem::path{"/"} / plan.settings.workdir / path).lexically_normal();
  }

  // All of one instruction's values see the variables from before it. In the old form, a blank stands for the sign.
  void set_variables(const std::string& text) {
    const auto before = visible();
    const auto end = text.find_first_of(" \t=");
    if (end == std::string::npos) throw RequestError{"ENV needs NAME=VALUE"};
    if (text[end] != '=') {
      plan.settings.env[text.substr(0, end)] = expand_whole(text.substr(text.find_first_not_of(" \t", end)), before);
      return;
    }
    for (const auto& word : expand_words(text, before)) {
      const auto [name, value] = split_assignment(word);
      if (!value) throw RequestError{quote(word), " is not NAME=VALUE; put quotes around a value with blanks"};
      plan.settings.env[name] = *value;
    }
  }

  Step& add_step(const Instruction& instruction) {
    return plan.steps.emplace_back(Step{instruction, {.user = plan.settings.user, .workdir = plan.settings.workdir}});
  }

  void add_run(Step& step) const {
    step.settings.env = visible();
    step.argv =
        json_words(step.instruction.rest).value_or(std::vector<std::string>{"/bin/sh", "-c", step.instruction.rest});
    if (step.argv.empty()) throw RequestError{"RUN needs a command"};
  }

  // A pattern may match nothing, as long as something else is copied.
  std::vector<Source> find_all(std::span<const std::string> names) const {
    const auto missing = [](const std::string& name) {
      return RequestError{quote(name), " is not in the context, or .dockerignore leaves it out"};
    };
    std::vector<Source> sources;
    for (const auto& name : names) {
      auto found = context_.find(name);
      if (found.empty() && name.find_first_of("*?[") == std::string::npos) throw missing(name);
      std::ranges::move(found, std::back_inserter(sources));
    }
    if (sources.empty()) throw missing(names.front());
    return sources;
  }

  void add_copy(Step& step) const {
    const auto& [kind, place, text, flags, rest] = step.instruction;
    const auto variables = visible();
    auto listed = json_words(rest);
    auto words = listed ? std::move(*listed) : expand_words(rest, variables);
    if (listed)
      std::ranges::transform(words, words.begin(), [&](const auto& word) { return expand_whole(word, variables); });
    if (words.size() < 2) throw RequestError{"COPY needs a source and a target"};
    step.sources = find_all(std::span{words}.first(words.size() - 1));
    step.target = whole_path(words.back());
    if (step.sources.size() > 1 && !step.target.ends_with('/')) step.target += '/';
    if (flags.contains("chown")) step.owner = expand_whole(flags.at("chown"), variables);
    if (flags.contains("chmod")) step.mode = parse_mode(expand_whole(flags.at("chmod"), variables));
  }

  const Context& context_;
};

}  // namespace

// Not the files' times, which a fresh checkout changes.
std::string Step::digest() const {
  Digest digest;
  digest.add_field(encode(instruction.kind, settings.env, settings.user, settings.workdir, argv, target, owner, mode));
  for (const auto& [name, files] : sources) {
    digest.add_field(encode(name, files.size()));
    for (const auto& file : files) {
      digest.add_field(encode(file.path, file.status.st_mode, file.target));
      if (S_ISREG(file.status.st_mode)) digest.add_field(digest_of_contents(file.open().get()));
    }
  }
  return digest.finish();
}

std::string base_of(const std::vector<Instruction>& instructions, const Variables& arguments) {
  const auto& from = *std::ranges::find(instructions, Kind::kFrom, &Instruction::kind);
  const auto variables = outer_arguments(instructions, arguments);
  std::vector<std::string> words;
  with_context(from.place, [&] {
    words = expand_words(from.rest, variables);
    const bool has_one_name = words.size() == 1 || (words.size() == 3 && lower_case(words[1]) == "as");
    if (!has_one_name || words.front().empty()) throw RequestError{"FROM needs one image's name"};
    const auto platform =
        from.flags.contains("platform") ? expand_whole(from.flags.at("platform"), variables) : "amd64";
    if (!platform.ends_with("amd64")) throw RequestError{"the platform ", quote(platform), " is not linux/amd64"};
  });
  return words.front();
}

Plan make_plan(const std::vector<Instruction>& instructions, const Variables& arguments, ImageSettings base,
               const Context& context) {
  const auto outer = outer_arguments(instructions, arguments);
  Planner planner{{arguments, outer}, std::move(base), context};
  for (const auto& instruction :
       std::span{std::ranges::find(instructions, Kind::kFrom, &Instruction::kind), instructions.end()}) {
    with_context(instruction.place, [&] { planner.follow(instruction); });
  }
  for (const auto& [name, value] : arguments) {
    if (!outer.contains(name) && !planner.arguments.values.contains(name))
      planner.plan.unused_arguments.push_back(name);
  }
  return std::move(planner.plan);
}

}  // namespace thaw::images
