#pragma once

#include <stdexcept>

namespace thaw {

// What `run` throws when there was no sandbox to be had, which need not be the request's fault.
class NoSandbox : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace thaw
