#pragma once

#include <stdexcept>
#include <stop_token>

#include "base/error.h"
#include "thaw/request.h"

namespace thaw {

// What `run` throws when there was no sandbox to be had, which need not be the request's fault.
class NoSandbox : public std::runtime_error {
 public:
  explicit NoSandbox(const std::runtime_error& cause)
      : std::runtime_error{cause.what()}, was_refused_{dynamic_cast<const BadInput*>(&cause) != nullptr} {}

  // Whether its options were at fault, rather than the host or the guest.
  bool was_refused() const { return was_refused_; }

 private:
  bool was_refused_;
};

// As `run`, but a request to stop kills the command, or interrupts the cell.
Result run_until(const std::stop_token& stop, Sandbox& sandbox, const Request& request, const RunOptions& options);

}  // namespace thaw
