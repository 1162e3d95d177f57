#pragma once

namespace thaw::net {

// Gives up what a proxy does not need, as far as the host allows: root, new privileges, and all files but those that
// the look-up of a name reads. Call it while there is one thread.
void confine();

}  // namespace thaw::net
