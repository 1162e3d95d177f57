#pragma once

#include "sandbox/exec/init_client.h"
#include "thaw/image.h"

namespace thaw::images {

// Who USER[:GROUP] is, by the guest's own /etc/passwd and /etc/group. Nothing is root.
struct Account {
  // Throws BadInput for a name that is not there.
  Account(InitClient& init, std::string_view spelled);

  exec::User ids;
  std::string name, home = "/";
};

// As a container engine would run it: with the image's user, working folder and variables, and room for a compiler.
Command command_of_image(InitClient& init, const ImageSettings& settings, std::vector<std::string> argv);

}  // namespace thaw::images
