#pragma once

#include <sys/types.h>

#include <optional>

#include "base/io.h"
#include "guest/init/accounts.h"
#include "guest/init/cgroup.h"
#include "guest/protocol.h"

namespace thaw::init {

// The child's ends. The channel is optional.
struct Streams {
  int input, out, err, channel;
};

// Starts the command inside `cgroup`, as the leader of a new session. `alone` says that nothing else of the user's
// runs. What goes wrong after the fork is reported as a shell would: on standard error, with exit code 126 or 127.
pid_t spawn(const exec::Exec& request, const Credentials& credentials, const Cgroup& cgroup, const Streams& streams,
            bool alone);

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
