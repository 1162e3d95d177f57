#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "base/timeline.h"

namespace thaw::serve {

// Counts requests for Prometheus. Any thread may use it.
class RequestMetrics {
 public:
  // `route` is one of ours, never a client's text.
  void add(const std::string& route, int status, Clock::duration time);
  std::string text() const;

 private:
  static constexpr std::array kBoundsMs{1, 5, 25, 100, 500, 2500, 10'000, 60'000};

  struct Counts {
    std::map<int, std::uint64_t> by_status;
    std::array<std::uint64_t, kBoundsMs.size()> within{};
    std::uint64_t all = 0;
    double seconds = 0;
  };

  mutable std::mutex mutex_;
  std::map<std::string, Counts> routes_;
};

std::string metric_heading(std::string_view name, std::string_view type, std::string_view help);

}  // namespace thaw::serve
