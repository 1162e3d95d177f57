#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "sandbox/guest.h"

namespace thaw {

// How the names of those templates begin that this installation, on this host, would use for the image.
std::string template_generation(const Asset& kernel, const Asset& initrd, const Asset& image, const HostCpu& cpu);

std::string template_folder(const GuestSpec& spec);

// Restores a clone of the template for `spec`. One that is missing, or that the monitor refuses, is built first;
// of several callers at once, one builds and the others wait. The builder holds a lock on `<folder>.lock`.
std::unique_ptr<Guest> clone_template(const GuestSpec& spec, Workload workload, Clock::time_point requested,
                                      const std::function<void(std::string_view)>& progress);

}  // namespace thaw
