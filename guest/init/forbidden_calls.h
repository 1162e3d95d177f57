#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/unique_fd.h"

namespace thaw::init {

// Puts this process, and so all that it starts, under a seccomp filter. A call that the filter names is held, and we
// are told: so the whole command can be ended, whichever of its processes made the call.
class ForbiddenCalls {
 public:
  explicit ForbiddenCalls(const std::string& program);

  int fd() const { return listener_.get(); }
  std::optional<pid_t> next_caller() const;

 private:
  UniqueFd listener_;
};

}  // namespace thaw::init
