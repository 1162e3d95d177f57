#pragma once

#include "base/unique_fd.h"
#include "sandbox/images/pack_request.h"
#include "sandbox/images/packer/stream.h"

namespace thaw::images {

// Has skopeo copy the request's image into the work folder, still packed. Returns the folder of that OCI layout.
UniqueFd download(const PackRequest& request, Progress& progress);

}  // namespace thaw::images
