#pragma once

#include "sandbox/exec/guest_files.h"

// As thaw/sandbox.h describes them.
namespace thaw {

void copy_in(const GuestFiles& guest, const std::string& from, const std::string& to);
// Throws once more than `room` has come: a guest can make a file of any size out of nothing.
void copy_out(const GuestFiles& guest, const std::string& from, const std::string& to, std::uint64_t room);

}  // namespace thaw
