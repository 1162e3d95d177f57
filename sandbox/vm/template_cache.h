#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "sandbox/vm/vm.h"

namespace thaw {

// How the names of those templates begin that this installation, on this host, would use for the image.
std::string template_generation(const Asset& kernel, const Asset& initrd, const Asset& image, const HostCpu& cpu);

std::string template_folder(const VmSpec& spec);

// Both need the lock on `<folder>.lock`. The folder appears and goes in one step, and its clones keep their open files.
// `fill` writes the files into the empty folder that it is given, and their checksums are added.
void replace_template(const std::string& folder, const std::function<void(const std::string&)>& fill);
void discard_template(const std::string& folder);

// Restores a clone of the template for `spec`. One that is missing, or that the monitor refuses, is built first;
// of several callers at once, one builds and the others wait. The builder holds a lock on `<folder>.lock`.
std::unique_ptr<Vm> clone_template(const VmSpec& spec, Workload workload, Clock::time_point requested,
                                   const std::function<void(std::string_view)>& progress);

}  // namespace thaw
