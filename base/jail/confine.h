#pragma once

#include <linux/filter.h>

#include <cstdint>
#include <span>

// How a program that reads a guest's bytes gives up its own rights. The monitor, the packer and the proxy take these
// steps in this order, and all but the last while they have one thread.
namespace thaw::jail {

// Whether this process's user is root on the host, rather than only in a user namespace. It needs /proc.
bool is_hosts_root();

// Makes root a user that owns nothing. Returns false if there is none to be, as in a user namespace with one id.
// With `still_reads`, it can read what root can, and has to be kept from writing by its filter.
[[nodiscard]] bool leave_root(bool still_reads = false);

// Drops every capability that `leave_root` has not been told to keep, and the means to gain one.
void drop_privileges(bool still_reads = false);

// Both of those. Throws HostError rather than stay the host's root.
void become_unprivileged(bool still_reads = false);

// By Landlock: it can then read only in these files and folders, write none, and trace no other process.
// Returns false if the host's kernel has no Landlock.
bool limit_files_to(std::span<const int> readable);

// Stands in a filter for the id of the process that installs it.
constexpr std::uint32_t kOwnProcess = 0x7fff'7ead;

// For all threads. Filters are compiled at build time, by base/jail/allowlist.h, so that no start pays for that.
void install_filter(std::span<const sock_filter> compiled);

[[noreturn]] void refuse_to_stay_root();

}  // namespace thaw::jail
