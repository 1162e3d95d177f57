#pragma once

#include <sys/fsuid.h>

#include "guest/protocol.h"

namespace thaw::init {

// While this lives, the init has only the user's rights over files, so that no planted link leads it further.
class ActingAs {
 public:
  explicit ActingAs(exec::User user) {
    ::setfsgid(user.gid);
    ::setfsuid(user.uid);
  }
  ActingAs(const ActingAs&) = delete;
  ActingAs& operator=(const ActingAs&) = delete;
  ~ActingAs() {
    ::setfsuid(0);
    ::setfsgid(0);
  }
};

}  // namespace thaw::init
