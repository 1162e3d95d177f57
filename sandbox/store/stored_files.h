#pragma once

#include <sys/stat.h>

#include <functional>
#include <span>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/unique_fd.h"

// What templates, sandboxes and records need of the file system that they are kept in.
namespace thaw {

// The last part of a link's target, or nothing if there is no link. Any other failure is thrown, since a target that is
// missed would be taken for garbage.
std::string name_linked_to(const std::string& link);

// Throws BadInput unless the home, and this folder in it, are the user's and closed to others' writes. Whoever can
// put a snapshot there chooses the guest that gets the user's files and secrets. Either may be missing.
void require_private(const std::string& home, const std::string& folder);

// A file is writable until it is finished, and then read-only and flushed. Where a server checks each change by the
// file's path and mode, as the emulated host's shared folders do, one that is read-only from the start cannot be given
// its size.
UniqueFd begin_file(const std::string& path);
void finish_file(int file, const std::string& path);

// These return when the contents, or a folder's names, would outlast a power cut.
void flush_file(int file, const std::string& path);
void flush_folder(const std::string& path);

// A descriptor to open its files through, so that they are all of one folder even if that is replaced meanwhile.
// These two return none, and leave `errno`, on a failure.
UniqueFd hold_folder(const std::string& path);
UniqueFd open_within(int folder, const std::string& name);

using FileId = std::pair<dev_t, ino_t>;
FileId identify(int file);
bool leads_to(const std::string& path, int file);

// Visits the runs of pages that are not all zeros, in order, and reads no long hole. The last page may be short.
void visit_data(int file, const std::function<void(std::uint64_t offset, std::span<const std::byte> pages)>& visit);

// To a new, flushed file, in which pages of zeros are holes.
void copy_sparse(int from, const std::string& path);

// Puts `failure` in front of what `work` throws, and keeps whose fault that is.
void with_context(const std::string& failure, const std::function<void()>& work);

}  // namespace thaw
