#include "sandbox/store/stored_files.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "base/io.h"
#include "base/units.h"
#include "base/zeros.h"

namespace thaw {
namespace {

// Many systems give each user a group of their own, under the same number, and a umask that lets it write.
bool others_can_write(const struct stat& status) {
  const bool has_own_group = status.st_gid == ::getegid() && status.st_gid == status.st_uid;
  return (status.st_mode & (has_own_group ? S_IWOTH : S_IWOTH | S_IWGRP)) != 0;
}

// Where the pages from `at` on stop being zeros, or start to.
std::size_t end_of_run(std::span<const std::byte> pages, std::size_t at, bool of_zeros) {
  while (at < pages.size()) {
    const auto page = pages.subspan(at, std::min<std::size_t>(kPageSize, pages.size() - at));
    if (is_zero(page) != of_zeros) break;
    at += page.size();
  }
  return at;
}

}  // namespace

void require_private(const std::string& home, const std::string& folder) {
  constexpr std::string_view kRemedy = "set THAW_HOME to a folder of your own";
  for (const auto& path : {home, concat(home, '/', folder)}) {
    struct stat status{};
    if (::stat(path.c_str(), &status) < 0 || !S_ISDIR(status.st_mode)) return;
    if (status.st_uid != ::geteuid()) {
      throw BadInput{"thaw's state is not private: ", quote(path), " belongs to user ", status.st_uid, "; ", kRemedy};
    }
    if (others_can_write(status)) {
      throw BadInput{"thaw's state is not private: others can write to ", quote(path), "; chmod go-w it, or ", kRemedy};
    }
  }
}

UniqueFd begin_file(const std::string& path) { return open_file(path, O_RDWR | O_CREAT | O_EXCL, 0600); }

void finish_file(int file, const std::string& path) {
  check(::fchmod(file, 0400), "cannot write ", quote(path));
  flush_file(file, path);
}

void flush_file(int file, const std::string& path) { check(::fsync(file), "cannot write ", quote(path)); }

// Some file systems cannot flush a folder, and nobody can flush one that they may only write to.
void flush_folder(const std::string& path) {
  const UniqueFd folder{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  const bool failed = folder ? ::fsync(folder.get()) < 0 && errno != EINVAL : errno != EACCES;
  if (failed) throw_errno("cannot write ", quote(path));
}

UniqueFd hold_folder(const std::string& path) {
  return UniqueFd{::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)};
}

UniqueFd open_within(int folder, const std::string& name) {
  return UniqueFd{::openat(folder, name.c_str(), O_RDONLY | O_CLOEXEC)};
}

FileId identify(int file) {
  const auto status = stat_of(file);
  return {status.st_dev, status.st_ino};
}

std::string name_linked_to(const std::string& link) {
  std::error_code error;
  auto name = std::filesystem::read_symlink(link, error).filename().string();
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::invalid_argument) {
    throw std::system_error{error, concat("cannot read ", quote(link))};
  }
  return name;
}

bool leads_to(const std::string& path, int file) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && FileId{status.st_dev, status.st_ino} == identify(file);
}

void visit_data(int file, const std::function<void(std::uint64_t, std::span<const std::byte>)>& visit) {
  const auto size = file_size(file);
  std::vector<std::byte> buffer(256 * kKiB);
  for (std::uint64_t offset = 0; offset < size; offset += buffer.size()) {
    const auto data = ::lseek(file, static_cast<off_t>(offset), SEEK_DATA);
    if (data < 0 && errno == ENXIO) return;
    offset = std::min(round_down(static_cast<std::uint64_t>(check(data, "seeking")), kPageSize), size);
    const auto pages = std::span{buffer}.first(std::min<std::uint64_t>(buffer.size(), size - offset));
    read_at(file, pages, offset);
    for (std::size_t start = 0; (start = end_of_run(pages, start, true)) < pages.size();) {
      const auto end = end_of_run(pages, start, false);
      visit(offset + start, pages.subspan(start, end - start));
      start = end;
    }
  }
}

void copy_sparse(int from, const std::string& path) {
  const auto to = begin_file(path);
  check(::ftruncate(to.get(), static_cast<off_t>(file_size(from))), "cannot write ", quote(path));
  visit_data(from, [&](std::uint64_t offset, auto pages) { write_at(to.get(), pages, offset); });
  finish_file(to.get(), path);
}

void with_context(const std::string& failure, const std::function<void()>& work) {
  try {
    work();
  } catch (const BadInput& error) {
    throw BadInput{failure, ": ", error.what()};
  } catch (const std::system_error& error) {
    const std::string_view text = error.what();  // It ends with the code's own text, which is added again.
    throw std::system_error{error.code(), concat(failure, ": ", text.substr(0, text.rfind(": ")))};
  } catch (const std::runtime_error& error) {
    throw std::runtime_error{concat(failure, ": ", error.what())};
  }
}

}  // namespace thaw
