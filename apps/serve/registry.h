#pragma once

#include <memory>
#include <string>
#include <vector>

#include "apps/serve/sandbox_entry.h"
#include "http/workers.h"

namespace thaw::serve {

// The sandboxes that have ids. Any thread may use it.
class Registry {
 public:
  Registry(Launcher& launcher, RecordStore& records);  // With those that the records holds paused.

  // Gives it an id and tokens of its own, and the machine's shape.
  std::shared_ptr<SandboxEntry> add(Description description, std::shared_ptr<RunningSandbox> machine,
                                    std::chrono::seconds timeout);

  std::shared_ptr<SandboxEntry> find(const std::string& id) const { return sandboxes_.find(id); }
  std::vector<std::shared_ptr<SandboxEntry>> all() const { return sandboxes_.all(); }
  bool kill(const std::string& id);

  void expire_those_due(http::Workers& workers);
  void close();

 private:
  void expire(SandboxEntry& sandbox);

  Launcher& launcher_;
  RecordStore& records_;
  Table<std::string, SandboxEntry> sandboxes_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace thaw::serve
