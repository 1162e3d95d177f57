#pragma once

#include <memory>
#include <string>
#include <vector>

#include "apps/serve/hosted.h"
#include "apps/serve/workers.h"

namespace thaw::serve {

// The sandboxes that have ids. Any thread may use it.
class Fleet {
 public:
  Fleet(Launcher& launcher, Shelf& shelf);  // With those that the shelf holds paused.

  // Gives it an id and tokens of its own, and the machine's shape.
  std::shared_ptr<Hosted> add(Description description, std::shared_ptr<Machine> machine, std::chrono::seconds timeout);

  std::shared_ptr<Hosted> find(const std::string& id) const { return sandboxes_.find(id); }
  std::vector<std::shared_ptr<Hosted>> all() const { return sandboxes_.all(); }
  bool kill(const std::string& id);

  void expire_those_due(Workers& workers);
  void close();

 private:
  void expire(Hosted& sandbox);

  Launcher& launcher_;
  Shelf& shelf_;
  Table<std::string, Hosted> sandboxes_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace thaw::serve
