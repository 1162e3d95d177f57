#include "guest/init/process_slot.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <termios.h>

#include <cstdlib>
#include <utility>

#include "base/socket.h"

namespace thaw::init {
namespace {

void join(UniqueFd& reader, UniqueFd& writer) {
  Pipe pipe;
  reader = std::move(pipe.read_end);
  writer = std::move(pipe.write_end);
}

}  // namespace

ProcessSlot::ProcessSlot(Cgroups& cgroups) : cgroup{cgroups.make()} {
  join(theirs.input, ours.input);
  join(ours.out, theirs.out);
  join(ours.err, theirs.err);
  for (const auto* end : {&ours.input, &ours.out, &ours.err}) set_nonblocking(end->get());
}

void ProcessSlot::give_to(exec::User user) {
  if (std::exchange(owner, user) == user) return;
  for (const auto* end : {&theirs.input, &theirs.out, &theirs.err}) {
    check(::fchown(end->get(), user.uid, user.gid), "fchown");
  }
}

void ProcessSlot::add_channel() {
  SocketPair pair{SOCK_STREAM};
  set_nonblocking(pair.ours.get());
  ours.channel = std::move(pair.ours);
  theirs.channel = std::move(pair.theirs);
}

void ProcessSlot::use_terminal(exec::Resize size) {
  ours.out = open_file("/dev/pts/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK);
  check(::unlockpt(ours.out.get()), "unlockpt");
  theirs.out.reset(check(::ioctl(ours.out.get(), TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "opening a terminal"));
  check(::fchown(theirs.out.get(), owner.uid, static_cast<gid_t>(-1)), "fchown");
  termios mode{};
  check(::tcgetattr(theirs.out.get(), &mode), "tcgetattr");
  mode.c_iflag |= IUTF8;
  check(::tcsetattr(theirs.out.get(), TCSANOW, &mode), "tcsetattr");
  ours.input = duplicate(ours.out.get());
  ours.err.reset();
  theirs.input = duplicate(theirs.out.get());
  theirs.err = duplicate(theirs.out.get());
  is_terminal = true;
  resize(size);
}

void ProcessSlot::resize(exec::Resize size) const {
  const winsize window{.ws_row = size.rows, .ws_col = size.columns};
  if (is_terminal) ::ioctl(ours.out.get(), TIOCSWINSZ, &window);
}

void ProcessSlots::prepare() {
  if (!spare_) spare_.emplace(cgroups_).give_to(last_user_);
}

ProcessSlot ProcessSlots::take(exec::User user) {
  auto spare = std::exchange(spare_, std::nullopt);
  auto slot = spare ? std::move(*spare) : ProcessSlot{cgroups_};
  slot.give_to(last_user_ = user);
  return slot;
}

}  // namespace thaw::init
