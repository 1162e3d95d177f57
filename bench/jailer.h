#pragma once

#include "bench/peer.h"

// Firecracker's jailer, at its cheapest: with its chroot, but with no cgroup, and no PID or network namespace.
namespace thaw::bench {

// Moves us to a mount namespace of our own, so that no cell outlives us. Throws RequestError.
void prepare_for_jailer(const std::string& jailer);

// A chroot for one monitor, in which `paths` are what they are outside.
class JailerCell {
 public:
  JailerCell(const std::string& firecracker, const std::vector<std::string>& paths);
  JailerCell(const JailerCell&) = delete;
  JailerCell& operator=(const JailerCell&) = delete;
  ~JailerCell();

  std::vector<Argument> command_line(const std::vector<Argument>& for_firecracker) const;

 private:
  std::string firecracker_;
  WorkFolder base_{kSocketParent};
};

}  // namespace thaw::bench
