#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "apps/serve/http/exchange.h"
#include "thaw/process.h"

namespace thaw::serve {

// Looks after a client while the request's own thread waits in libthaw.
class Attendant {
 public:
  // `tick` runs on a thread of its own at each interval, and at once when the client or the sandbox goes.
  // It is told whether either has gone.
  Attendant(Exchange& exchange, Clock::duration interval, std::function<void(bool is_over)> tick);
  Attendant(const Attendant&) = delete;
  Attendant& operator=(const Attendant&) = delete;
  ~Attendant();

 private:
  Event done_;
  std::thread thread_;
};

// Stops a process that another thread reads, by repeated calls. A cell keeps its state if it heeds an interrupt in
// time.
class Interrupter {
 public:
  Interrupter(Process& process, bool is_cell) : process_{process}, interrupts_left_{is_cell ? 3 : 0} {}

  void operator()();

 private:
  Process& process_;
  int interrupts_left_;
  Clock::time_point next_;
};

}  // namespace thaw::serve
