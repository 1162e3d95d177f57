#pragma once

#include <optional>

#include "base/io.h"
#include "guest/init/cgroup.h"
#include "guest/protocol.h"

namespace thaw::init {

// What a command needs besides its process.
struct Berth {
  explicit Berth(Cgroup its_cgroup);

  // Opening /dev/stdout checks the pipe's owner.
  void give_to(exec::User user);

  Cgroup cgroup;
  Pipe input, out, err;  // Our ends do not block.
  exec::User owner;
};

// A berth that is made before the snapshot costs a clone nothing.
class Berths {
 public:
  void prepare();
  Berth take(exec::User user);
  void retire(const Berth& berth) { cgroups_.retire(berth.cgroup); }

 private:
  Cgroups cgroups_;
  std::optional<Berth> spare_;
  exec::User last_user_;
};

}  // namespace thaw::init
