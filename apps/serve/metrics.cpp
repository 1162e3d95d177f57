#include "apps/serve/metrics.h"

#include "base/text.h"

namespace thaw::serve {

std::string metric_heading(std::string_view name, std::string_view type, std::string_view help) {
  return concat("# HELP ", name, ' ', help, "\n# TYPE ", name, ' ', type, '\n');
}

void RequestMetrics::add(const std::string& route, int status, Clock::duration time) {
  const std::lock_guard lock{mutex_};
  auto& counts = routes_[route];
  ++counts.by_status[status];
  ++counts.all;
  counts.seconds += to_ms(time) / 1000;
  for (std::size_t i = 0; i < kBoundsMs.size(); ++i) counts.within.at(i) += to_ms(time) <= kBoundsMs.at(i) ? 1U : 0U;
}

std::string RequestMetrics::text() const {
  auto totals = metric_heading("thaw_requests_total", "counter", "Requests that have ended.");
  auto times = metric_heading("thaw_request_seconds", "histogram", "From a request's headers to its response's end.");
  const std::lock_guard lock{mutex_};
  for (const auto& [route, counts] : routes_) {
    const auto label = concat("{route=\"", route, '"');
    for (const auto& [status, count] : counts.by_status) {
      totals += concat("thaw_requests_total", label, ",status=\"", status, "\"} ", count, '\n');
    }
    for (std::size_t i = 0; i < kBoundsMs.size(); ++i) {
      const auto bound = std::to_string(kBoundsMs.at(i) / 1000.0);
      times += concat("thaw_request_seconds_bucket", label, ",le=\"", bound, "\"} ", counts.within.at(i), '\n');
    }
    times += concat("thaw_request_seconds_bucket", label, ",le=\"+Inf\"} ", counts.all, '\n',
                    "thaw_request_seconds_sum", label, "} ", std::to_string(counts.seconds), '\n',
                    "thaw_request_seconds_count", label, "} ", counts.all, '\n');
  }
  return totals + times;
}

}  // namespace thaw::serve
