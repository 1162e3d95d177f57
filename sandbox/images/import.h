#pragma once

#include <string>

#include "sandbox/installation.h"
#include "thaw/image.h"

namespace thaw::images {

// Has the packer write the image of `source` to an empty file, and returns its digest. Throws BadInput.
std::string pack(const Installation& installation, const std::string& source, const ImportOptions& options,
                 const std::string& work_folder, int image);

}  // namespace thaw::images
