#pragma once

#include <string>

#include "apps/serve/routes/call.h"

namespace thaw::serve {

// The guest's user that a request names, and what paths mean to that one.
class GuestUser {
 public:
  explicit GuestUser(const Call& call);

  Sandbox guest() const { return machine_.handle(settings_); }  // With this user's rights.
  const Command& settings() const { return settings_; }

  // Absolute. `~` is the user's home, and so is the start of a relative path, unless the sandbox has a working folder.
  std::string path(std::string_view text) const;

 private:
  const RunningSandbox& machine_;
  std::string home_, workdir_;
  Command settings_;
};

inline std::string name_in(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace thaw::serve
