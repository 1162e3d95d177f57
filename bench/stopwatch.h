#pragma once

#include <cstdint>
#include <vector>

#include "base/timeline.h"
#include "base/unique_fd.h"
#include "bench/results.h"

namespace thaw::bench {

// Marks the part of a run that is measured. One that counts also gives the VM exits in that part, of every VM that
// this thread has started since its construction, however indirectly. It reads KVM's tracepoints, which slow each
// exit, so a run is either timed or counted.
class Stopwatch {
 public:
  enum class Mode { kTime, kCount };

  // Throws std::system_error if the tracepoints are closed to this user.
  explicit Stopwatch(Mode mode);

  Clock::time_point start();
  Sample stop() const;

 private:
  struct Counter {
    const char* figure;
    UniqueFd event;
    std::uint64_t at_start = 0;
  };

  std::vector<Counter> counters_;
  Clock::time_point started_;
};

}  // namespace thaw::bench
