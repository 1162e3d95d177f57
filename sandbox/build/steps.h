#pragma once

#include "sandbox/build/plan.h"
#include "sandbox/exec/guest_files.h"
#include "sandbox/store/cache_dir.h"
#include "sandbox/vm/backend.h"

namespace thaw::images {

// The files of build steps, each under the digest of all that led to it.
inline CacheDir step_cache(const Installation& installation) { return {installation, "images/steps"}; }

// A sandbox in which a build's steps are carried out.
class BuildSandbox {
 public:
  BuildSandbox(const BuildOptions& options, const Locations& locations, Asset image);

  // Throws if the step fails.
  void carry_out(const Step& step);
  bool has_used_network() const { return has_used_network_; }

  // Writes a step's file, with all that has changed.
  void export_to(int file);

 private:
  BuildSandbox(const BuildOptions& options, std::unique_ptr<Backend> backend);

  void run(const Step& step);
  void copy(const Step& step);
  void put(const ContextFile& file, const std::string& path, exec::User owner, std::optional<std::uint32_t> mode);
  void make_folder(const std::string& path, exec::User owner, std::uint32_t mode);

  const BuildOptions& options_;
  InitClient& init_;
  GuestFiles files_;
  Sandbox sandbox_;
  bool has_used_network_ = false;
};

}  // namespace thaw::images
