#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "apps/mcp/policy.h"

namespace thaw::mcp {

constexpr std::string_view kMainSandbox = "main";

// The main sandbox, which is made when it is first needed, and the forks.
// Threads may call at once, but not with the same name. All throw std::runtime_error, in words for the model.
class Sandboxes {
 public:
  explicit Sandboxes(const Policy& policy) : policy_{policy}, secrets_{policy.setup.sandbox.defaults.secrets} {}

  std::shared_ptr<Sandbox> get(const std::string& name);
  std::string fork(const std::string& name);  // Returns the copy's name, which is never used again.
  void discard(const std::string& name);

  Variables secrets();  // The operator's, and those of a saved sandbox once it has been resumed.

  // A cancelled call has no answer, so the next one tells of an interpreter that it took along.
  void note_loss(const std::string& name);
  bool take_loss(const std::string& name);

 private:
  std::shared_ptr<Sandbox> find(const std::string& name);  // None, for a main one that has yet to be made.

  const Policy& policy_;
  std::mutex forking_;  // Held from the count to the insertion, and taken first.
  std::uint64_t forks_made_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Sandbox>> sandboxes_{{std::string{kMainSandbox}, nullptr}};
  Variables secrets_;
  std::set<std::string> untold_losses_;
};

}  // namespace thaw::mcp
