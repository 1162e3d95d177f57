#include "thaw/result.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace thaw {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kTimedOut = 124, kFailed = 125, kSignalBase = 128;

Json or_null(std::optional<int> number) { return number ? Json(*number) : Json(); }

double to_microseconds(double milliseconds) { return std::round(milliseconds * 1000) / 1000; }

}  // namespace

std::string_view status_name(Status status) {
  switch (status) {
    case Status::kExited: return "exited";
    case Status::kSignaled: return "signaled";
    case Status::kTimeout: return "timeout";
    case Status::kOutOfMemory: return "out_of_memory";
    case Status::kVmFailure: break;
  }
  return "vm_failure";
}

std::string trace_json(const std::vector<Phase>& phases) {
  const auto microseconds = [](auto duration) { return std::chrono::duration<double, std::micro>{duration}.count(); };
  Json events = Json::array();
  for (const auto& phase : phases) {
    events.push_back({{"name", phase.name},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"ts", microseconds(phase.start - phases.front().start)},
                      {"dur", microseconds(phase.end - phase.start)}});
  }
  return Json{{"traceEvents", events}, {"displayTimeUnit", "ms"}}.dump(-1, ' ', false, Json::error_handler_t::replace);
}

int Outcome::shell_code() const {
  if (status == Status::kTimeout) return kTimedOut;
  if (status == Status::kVmFailure) return kFailed;
  return signal ? kSignalBase + *signal : exit_code.value_or(kFailed);
}

std::string Result::json() const {
  Json json{{"status", status_name(status)},
            {"exit_code", or_null(exit_code)},
            {"signal", or_null(signal)},
            {"stdout", out.data},
            {"stderr", err.data},
            {"stdout_truncated", out.truncated},
            {"stderr_truncated", err.truncated}};
  if (!is_utf8(out.data)) json["stdout_base64"] = base64(out.data);
  if (!is_utf8(err.data)) json["stderr_base64"] = base64(err.data);
  if (!failure.empty()) json["failure"] = {{"reason", failure}, {"console", console}};
  json["metrics"] = {{"start_ms", to_microseconds(metrics.start_ms)},
                     {"wall_ms", to_microseconds(metrics.wall_ms)},
                     {"cpu_ms", to_microseconds(metrics.cpu_ms)},
                     {"max_memory_bytes", metrics.max_memory_bytes}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace thaw
