#include "bench/stopwatch.h"

#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/io.h"
#include "base/units.h"

namespace thaw::bench {
namespace {

UniqueFd count_tracepoint(std::string_view name) {
  perf_event_attr event{.type = PERF_TYPE_TRACEPOINT, .size = sizeof event};
  event.config = std::stoull(read_file(concat("/sys/kernel/tracing/events/kvm/", name, "/id"), kKiB));
  event.inherit = 1;
  const auto fd = ::syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
  return UniqueFd{static_cast<int>(check(fd, "cannot count ", name))};
}

std::uint64_t count_of(const UniqueFd& event) {
  std::uint64_t count = 0;
  check(::read(event.get(), &count, sizeof count), "reading a count of VM exits");
  return count;
}

}  // namespace

Stopwatch::Stopwatch(Mode mode) {
  if (mode == Mode::kTime) return;
  counters_.push_back({kVmExits, count_tracepoint("kvm_exit")});
  counters_.push_back({kUserExits, count_tracepoint("kvm_userspace_exit")});
  counters_.push_back({"guest_faults", count_tracepoint("kvm_page_fault")});
}

Clock::time_point Stopwatch::start() {
  for (auto& counter : counters_) counter.at_start = count_of(counter.event);
  return started_ = Clock::now();
}

Sample Stopwatch::stop() const {
  Sample sample{.ms = to_ms(Clock::now() - started_)};
  for (const auto& counter : counters_) {
    sample.exits.emplace_back(counter.figure, count_of(counter.event) - counter.at_start);
  }
  return sample;
}

}  // namespace thaw::bench
