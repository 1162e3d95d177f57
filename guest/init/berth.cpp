#include "guest/init/berth.h"

#include <utility>

namespace thaw::init {

Berth::Berth(Cgroup its_cgroup) : cgroup{std::move(its_cgroup)} {
  for (const auto* end : {&input.write_end, &out.read_end, &err.read_end}) set_nonblocking(end->get());
}

void Berth::give_to(exec::User user) {
  if (std::exchange(owner, user) == user) return;
  for (const auto* pipe : {&input, &out, &err}) check(::fchown(pipe->read_end.get(), user.uid, user.gid), "fchown");
}

void Berths::prepare() {
  if (!spare_) spare_.emplace(cgroups_.make()).give_to(last_user_);
}

Berth Berths::take(exec::User user) {
  auto spare = std::exchange(spare_, std::nullopt);
  auto berth = spare ? std::move(*spare) : Berth{cgroups_.make()};
  berth.give_to(last_user_ = user);
  return berth;
}

}  // namespace thaw::init
