#pragma once

#include <map>

#include "base/unique_fd.h"
#include "guest/init/operation.h"
#include "guest/init/tree_walk.h"

namespace thaw::init {

// Sends what the writable layer holds, as the overlay means it.
class Exporter final : public Operation {
 public:
  Exporter(int layer, Replies replies);

  void watch(Poller& poller) override;

 private:
  void add(const TreeWalk::Item& item);
  void add_contents();

  TreeWalk walk_;
  std::map<std::pair<dev_t, ino_t>, std::string> first_names_;
  UniqueFd file_;
  std::uint64_t file_left_ = 0;
  ByteQueue unsent_;
};

}  // namespace thaw::init
