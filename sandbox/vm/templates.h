#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "sandbox/vm/vm.h"

namespace thaw {

// Part of each template's key. Raise it when a change to the builder or the monitor should retire those on disk.
constexpr std::uint32_t kTemplateRecipe = 6;

// Long enough for a guest to finish what its kernel has put off, which every clone would otherwise do.
constexpr std::chrono::milliseconds kSettleTime{300};

// Readies a booted guest for its snapshot. A small one gets less.
void warm_up(InitClient& init, std::uint64_t memory_bytes, const std::optional<ImageSettings>& imported = {});

// Boots a guest, warms it up, and saves it to an empty folder, with the pages that each workload touches in a clone.
void build_template(const VmSpec& spec, const std::string& folder);

// Through one descriptor of the folder, so that a rebuild meanwhile cannot mix two templates' files.
// None if one is missing.
std::optional<SnapshotFiles> open_template(const VmSpec& spec, const std::string& folder, Workload workload);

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
