#pragma once

#include "base/unique_fd.h"
#include "sandbox/model/fields.h"
#include "thaw/live.h"

namespace thaw {

void fields(auto& codec, Mount& mount) { codec(mount.host_path, mount.guest_path, mount.digest); }

// What a sandbox is, apart from its machine's state. A change to the fields is a new format.
struct Manifest {
  void fields(auto& codec) {
    auto& d = options.defaults;
    codec(options.image, image_digest, options.memory_bytes, options.disk_bytes, options.cpus);
    codec(d.env, d.secrets, d.user, d.workdir, d.timeout, d.cpu_time, d.processes, d.output_limit, d.artifact_limit);
    codec(created, expiry.idle, expiry.lifetime, lived);
    codec(options.require_jail, options.mounts, options.network);  // Since version 2.
  }

  SandboxOptions options;
  std::string image_digest;
  std::chrono::milliseconds created{};  // Unix time.
  Expiry expiry;
  std::chrono::milliseconds lived{};  // Before its last pause.
};

// For a copy, which cannot have the same ports of the host's, and gets free ones on loopback.
void give_up_ports(Manifest& manifest);

// Returns the file, which has to be empty.
UniqueFd write_manifest(UniqueFd file, const Manifest& manifest);
// Throws BadInput.
Manifest read_manifest(int file);

}  // namespace thaw
