#include "sandbox/admin/folder_check.h"

#include <fcntl.h>

#include "base/io.h"
#include "base/sealed_file.h"

namespace thaw {
namespace {

// It looks first, since opening a pipe would wait for ever.
UniqueFd open_regular(int folder, const std::string& name) {
  struct stat status{};
  if (::fstatat(folder, name.c_str(), &status, 0) == 0 && !S_ISREG(status.st_mode)) {
    throw RequestError{"it is not a regular file"};
  }
  auto file = open_within(folder, name);
  if (!file && errno == ENOENT) throw RequestError{"it is missing"};
  if (!file) throw_errno("cannot open ", quote(name));
  return file;
}

}  // namespace

void require_size(std::uint64_t found, std::uint64_t expected) {
  if (found == expected) return;
  throw RequestError{found < expected ? "it is truncated" : "it has grown", ", to ", found, " bytes from ", expected};
}

ChecksumCache::Key ChecksumCache::key_of(int file) {
  const auto status = stat_of(file);
  return {{status.st_dev, status.st_ino}, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

Sum ChecksumCache::sum(int file) {
  const auto key = key_of(file);
  const auto known = sums_.find(key);
  return (known != sums_.end() ? known : sums_.emplace(key, sum_of(file)).first)->second;
}

std::optional<bool> ChecksumCache::matches(int file, const std::string& digest) {
  const std::pair key{key_of(file), digest};
  const auto known = matches_.find(key);
  return (known != matches_.end() ? known : matches_.emplace(key, has_digest(file, digest)).first)->second;
}

FolderCheck::FolderCheck(std::string path, ChecksumCache& checksums)
    : path_{std::move(path)}, checksums_{checksums}, folder_{hold_folder(path_)} {
  if (!folder_) {
    if (is_shortage(errno)) throw_errno("cannot open ", quote(path_));
    faults_.push_back("its folder cannot be opened: " + describe_errno(errno));
  } else if (has(kSumsFile)) {
    check(kSumsFile, [this](int file) { sums_ = read_sums(file); });
  } else {
    leave_unchecked(
        "it has no checksums, as when an earlier release stored it, so its memory and changes were not read");
  }
}

bool FolderCheck::has(const std::string& name) const {
  struct stat status{};
  return ::fstatat(folder_.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

void FolderCheck::compare(const std::string& name, int file) {
  if (!sums_ || !sums_->contains(name)) return;
  const auto& noted = sums_->at(name);
  require_size(file_size(file), noted.size);
  if (checksums_.sum(file) != noted) throw RequestError{"it does not match its checksum"};
}

void FolderCheck::check(const std::string& name, const Test& test) {
  if (!folder_) return;
  const auto note = [&](std::string_view fault) {
    damaged_.push_back(name);
    faults_.push_back(concat(printable(name), ": ", fault));
  };
  try {
    const auto file = open_regular(folder_.get(), name);
    compare(name, file.get());
    if (test) test(file.get());
  } catch (const NewerFormat& error) {
    leave_unchecked(error.what());
  } catch (const RequestError& error) {
    note(error.what());
  } catch (const std::system_error& error) {
    if (is_shortage(error.code().value())) throw;  // It says nothing about the file.
    note("it cannot be read: " + error.code().message());
  }
}

bool FolderCheck::is_current() const {
  if (folder_) return leads_to(path_, folder_.get());
  struct stat status{};
  return ::lstat(path_.c_str(), &status) == 0 && !hold_folder(path_);
}

Inspection FolderCheck::inspection(Inspection::Kind kind, std::string name) const {
  using enum Inspection::Verdict;
  return {.kind = kind,
          .name = std::move(name),
          .verdict = !faults_.empty() ? kDamaged
                     : !gaps_.empty() ? kUnchecked
                                      : kIntact,
          .problem = joined(faults_.empty() ? gaps_ : faults_, "; ")};
}

}  // namespace thaw
