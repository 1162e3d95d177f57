#pragma once

#include "sandbox/files/guest_files.h"

// As thaw/sandbox.h describes them.
namespace thaw {

void copy_in(const GuestFiles& guest, const std::string& from, const std::string& to);
void copy_out(const GuestFiles& guest, const std::string& from, const std::string& to);

}  // namespace thaw
