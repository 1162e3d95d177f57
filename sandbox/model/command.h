#pragma once

#include "guest/protocol.h"
#include "sandbox/model/script.h"
#include "thaw/command.h"

// From a caller's command to the init's request. Each function throws RequestError for one that cannot be run.
namespace thaw {

constexpr const char* kUsualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

// As `with_defaults`, but what neither sets stays unset.
Command merge_defaults(Command command, const Command& defaults);

// The same for a guest's defaults. A secret that gives way stays masked, since the guest may still hold it.
Command replace_defaults(const Command& newer, const Command& older);

// The secrets stay masked, but are no longer given to commands.
Command without_secrets(Command defaults);

struct Account {
  exec::User ids;
  std::string name, home;
};

// For `user`, `root` and numbers, which mean the same in every image. Only the guest knows any other name.
std::optional<Account> usual_account(std::string_view spelled);

// Who acts, and where.
struct UserAndDir {
  // Without a guest. An account that only it knows gets the home `~`, and the numbers of nobody.
  explicit UserAndDir(const Command& command);
  UserAndDir(const Command& command, Account found);
  std::string path_of(const std::string& name) const;  // Absolute. A leading `~` is the home.

  Account account;
  std::string workdir;

 private:
  std::string expand(const std::string& name) const;
};

inline bool wants_artifacts(const Command& command) {
  return command.list_artifacts || !command.out.empty() || command.inline_artifacts != 0;
}

// Checks what can be checked of a sandbox's defaults.
void check_defaults(const Command& defaults);

// `script` is that of its code, if it has any.
exec::Exec request_for(const Command& command, const std::optional<Script>& script,
                       const std::optional<UserAndDir>& where = {});

}  // namespace thaw
