#pragma once

#include <sys/types.h>

#include <vector>

#include "guest/protocol.h"

namespace thaw::init {

// Those of /etc/group as it is now, beside the user's own. None unless /etc/passwd has an account with both numbers.
std::vector<gid_t> groups_of(exec::User user);

// What a process starts with. A warm interpreter stands in only for one that would have the same.
struct Credentials {
  exec::User user;
  std::vector<gid_t> groups;
  bool may_gain_privilege = false;
  bool operator==(const Credentials&) const = default;
};

// While this lives, the init has only the user's rights over files, so that no planted link leads it further.
class ActingAs {
 public:
  explicit ActingAs(exec::User user);
  ActingAs(const ActingAs&) = delete;
  ActingAs& operator=(const ActingAs&) = delete;
  ~ActingAs();
};

}  // namespace thaw::init
