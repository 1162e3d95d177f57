#include "sandbox/exec/reports.h"

#include "base/text.h"
#include "sandbox/run/splitter.h"
#include "tests/fuzz/protocol.h"

// What the user's code may write to its driver's channel.
namespace thaw::fuzz {
namespace {

constexpr const char* kSecret = "hunter2";
constexpr std::size_t kMaxDepth = 100;

std::string any_string(Input& in) {
  std::string text;
  for (auto count = in.below(4); count > 0; --count) {
    text += in.rarely()
                ? in.text(4)
                : in.pick({"a", kSecret, "hunter\\u0032", "\\ud83d", "\\ude00", "\\u0000", "\\\\", "\\\"", "[", "é"});
    if (in.rarely()) text += R"(\ud8"x)";  // Where the string ends depends on how the escape is read.
    // Cutting a piece short makes every kind of broken escape.
    if (in.rarely()) text.resize(text.size() - in.below(std::min<std::size_t>(text.size(), 4) + 1));
  }
  return '"' + text + '"';
}

std::string any_value(Input& in, unsigned depth) {
  switch (in.below(depth < 3 ? 7 : 4)) {
    case 0: return in.pick({"1", "0", "-1", "1.5", "4294967297", "1e999", "null", "true"});
    case 1: {
      const auto levels = in.below(4) == 1 ? in.below(2 * kMaxDepth) : 1;
      return std::string(levels, '[') + std::string(levels, ']');
    }
    case 2:
    case 3: return any_string(in);
    case 4: {
      const auto key = any_string(in);
      return concat('{', key, ':', any_value(in, depth + 1), '}');
    }
    default: const auto first = any_value(in, depth + 1); return concat('[', first, ',', any_value(in, depth + 1), ']');
  }
}

std::string any_members(Input& in, std::initializer_list<const char*> keys) {
  std::string members;
  for (const auto* key : keys) members += concat(",\"", key, "\":", any_value(in, 0));
  return members;
}

std::string any_line(Input& in) {
  switch (in.below(5)) {
    case 0: return any_value(in, 0);
    case 1: return R"({"error":{"":0)" + any_members(in, {"type", "message", "line", "column", "traceback"}) + "}}";
    case 2: {
      std::string many;
      for (auto count = in.rarely() ? in.below(70) : 0; count > 0; --count) many += concat(",\"", count, "\":\"\"");
      return R"({"result":{"":0)" + many + any_members(in, {"text/plain", "image/png", kSecret}) + "}}";
    }
    default:
      const auto head = concat(R"({"call":")", in.pick({"echo", "echo", "first", "broken", "none"}), R"(","id":1)");
      return head + any_members(in, {"args", "kwargs"}) + '}';
  }
}

std::size_t depth_of(std::string_view json) {
  Nesting nesting;
  std::size_t deepest = 0;
  for (const char next : json) {
    nesting.step(next);
    deepest = std::max(deepest, nesting.depth());
  }
  return deepest;
}

// All that comes of the stream, if it arrives in pieces of this size.
std::vector<std::string> hear(std::string_view stream, std::size_t piece_size) {
  // Checked afterwards, since what a tool throws becomes its answer.
  std::size_t deepest = 0;
  const Tool echo = [&](const ToolCall& call) {
    deepest = std::max({deepest, depth_of(call.args), depth_of(call.kwargs)});
    return call.args;
  };
  const Tool first = [&](const ToolCall& call) { return echo(call).substr(1, call.args.find_first_of(",]") - 1); };
  const std::map<std::string, Tool> tools{{"echo", echo}, {"first", first}, {"broken", [](auto&) { return "{"; }}};
  const Variables secrets{{"KEY", kSecret}};
  Reports reader{tools, secrets};

  std::vector<std::string> heard;
  for (std::size_t at = 0; at < stream.size(); at += piece_size) {
    reader.push(stream.substr(at, piece_size), [&](std::string_view answer) {
      require(std::ranges::count(answer, '\0') == 3 && answer.back() == '\0', "an answer is three fields");
      heard.emplace_back(answer);
    });
  }
  require(deepest <= kMaxDepth, "a tool's arguments are not nested so deep that reading them overflows the stack");

  Outcome outcome;
  reader.move_into(outcome, true);
  const auto keep = [&](const std::string& text) {
    require(heard.emplace_back(text).find(kSecret) == std::string::npos, "a secret is masked");
    require(is_utf8(text), "a report is text");
  };
  if (const auto& error = outcome.error) keep(concat(error->type, '\n', error->message, '\n', error->traceback));
  for (const auto& display : outcome.results.value()) {
    for (const auto& [mime, data] : display)
      keep(concat(mime, '\n', mime == "image/png" || mime == "image/jpeg" ? "" : data));
  }
  return heard;
}

}  // namespace

unsigned reports(Input& in) {
  const auto piece_size = 1 + in.below(64);
  std::string stream;
  for (auto lines = 1 + in.below(3); lines > 0; --lines) stream += in.damage(any_line(in)) + '\n';
  const auto heard = hear(stream, stream.size());
  require(heard == hear(stream, piece_size), "it does not matter where the stream is cut");
  return static_cast<unsigned>(heard.size());
}

}  // namespace thaw::fuzz
