#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "thaw/request.h"

namespace thaw {

struct BatchProgress {
  std::size_t done = 0;
  std::size_t failed = 0;            // Of those: all but the ones that exited with 0.
  std::optional<std::size_t> total;  // Known for a file.
};

// Both functions are called on the thread that runs the batch.
struct BatchOptions {
  Request base;                    // What each request is laid over.
  unsigned jobs = 0;               // By default one for each CPU that this process may use.
  std::uint64_t memory_bytes = 0;  // The pool's bound.
  std::optional<std::chrono::milliseconds> cache;
  std::function<void(std::string_view)> on_result;  // One line of JSON, without its end, in the requests' order.
  std::function<void(const BatchProgress&)> on_progress;
};

// Runs each request, of JSON Lines or of one JSON array, in a fresh sandbox, as soon as it has been read.
// A bad request gets the status `invalid_request`. Throws if the input cannot be read, or if this host cannot make the
// sandbox of `base`; the results before that point have been given out by then.
BatchProgress run_batch(int input_fd, const BatchOptions& options);

}  // namespace thaw
