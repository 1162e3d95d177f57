#pragma once

#include <array>
#include <chrono>
#include <csignal>
#include <span>

#include "guest/protocol.h"

// How a command is stopped: by the init at a limit, and by the host when its caller asks.
namespace thaw::exec {

struct StopStep {
  std::chrono::milliseconds after;
  int signal;  // 0 in the last step, at which the init reports the command as over, before the host gives up.
};

// A driver that has yet to read its cell ignores an interrupt, so that is repeated.
inline std::span<const StopStep> stop_steps(bool is_cell) {
  using namespace std::chrono_literals;
  static constexpr std::array<StopStep, 6> kForCell{{{0ms, SIGINT},
                                                     {300ms, SIGINT},
                                                     {1s, SIGINT},
                                                     {2s, SIGINT},
                                                     {kInterruptGrace, SIGKILL},
                                                     {kInterruptGrace + 1s, 0}}};
  static constexpr std::array<StopStep, 2> kForCommand{{{0ms, SIGKILL}, {2s, 0}}};
  return is_cell ? std::span<const StopStep>{kForCell} : kForCommand;
}

}  // namespace thaw::exec
