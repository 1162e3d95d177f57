#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "sandbox/guest.h"

namespace thaw {

std::string template_folder(const GuestSpec& spec);

// Restores a clone of the template for `spec`. One that is missing, or that the monitor refuses, is built first;
// of several callers at once, one builds and the others wait.
std::unique_ptr<Guest> clone_template(const GuestSpec& spec, Clock::time_point requested,
                                      const std::function<void(std::string_view)>& progress);

}  // namespace thaw
