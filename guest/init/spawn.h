#pragma once

#include <sys/types.h>

#include <array>

#include "guest/init/cgroup.h"
#include "guest/protocol.h"

namespace thaw::init {

// Starts the command inside `cgroup`, as the leader of a new session, with `streams` as its standard ones.
// What goes wrong after the fork is reported as a shell would: on standard error, with exit code 126 or 127.
pid_t spawn(const exec::Exec& request, const Cgroup& cgroup, const std::array<int, 3>& streams);

}  // namespace thaw::init
