#pragma once

#include <sys/types.h>

#include "guest/init/cgroup.h"
#include "guest/protocol.h"

namespace thaw::init {

// The child's ends. The channel is optional.
struct Streams {
  int input, out, err, channel;
};

// Starts the command inside `cgroup`, as the leader of a new session. `alone` says that nothing else of the user's
// runs. What goes wrong after the fork is reported as a shell would: on standard error, with exit code 126 or 127.
pid_t spawn(const exec::Exec& request, const Cgroup& cgroup, const Streams& streams, bool alone);

}  // namespace thaw::init
