#pragma once

#include <optional>

#include "base/io.h"
#include "guest/init/cgroup.h"
#include "guest/init/spawn.h"

namespace thaw::init {

// What a command needs besides its process.
struct ProcessSlot {
  struct Ends {
    UniqueFd input, out, err, channel;
  };

  explicit ProcessSlot(Cgroups& cgroups);

  // Opening /dev/stdout checks the owner of what is behind it.
  void give_to(exec::User user);
  void add_channel();
  // In place of the pipes. Our `err` is then closed.
  void use_terminal(exec::Resize size);
  void resize(exec::Resize size) const;

  Streams streams() const { return {theirs.input.get(), theirs.out.get(), theirs.err.get(), theirs.channel.get()}; }

  Ends ours, theirs;  // Ours do not block.
  Cgroup cgroup;
  exec::User owner;
  bool is_terminal = false;
};

// A slot that is made before the snapshot costs a clone nothing.
class ProcessSlots {
 public:
  void prepare();
  ProcessSlot take(exec::User user);

 private:
  Cgroups cgroups_;
  std::optional<ProcessSlot> spare_;
  exec::User last_user_;
};

}  // namespace thaw::init
