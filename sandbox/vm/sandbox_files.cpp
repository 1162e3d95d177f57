#include "base/io.h"
#include "sandbox/exec/copy.h"
#include "sandbox/vm/backend.h"

// The part of Sandbox that is about the guest's files.
namespace thaw {
namespace {

GuestFiles files_of(Backend& backend, const SandboxOptions& options) { return backend.init().files(options.defaults); }

}  // namespace

void Sandbox::write_file(const std::string& path, std::string_view contents, std::uint32_t mode) {
  files_of(*backend_, options_).write({.path = path, .mode = mode}, contents);
}

std::string Sandbox::read_file(const std::string& path, std::uint64_t limit) {
  return files_of(*backend_, options_).read_whole(path, limit);
}

void Sandbox::make_folder(const std::string& path, std::uint32_t mode) {
  files_of(*backend_, options_).write({.path = path, .kind = exec::Entry::Kind::kFolder, .mode = mode});
}

void Sandbox::make_link(const std::string& path, const std::string& target) {
  files_of(*backend_, options_).write({.path = path, .kind = exec::Entry::Kind::kLink, .target = target});
}

bool Sandbox::is_folder(const std::string& path) { return files_of(*backend_, options_).is_folder(path); }

void Sandbox::copy_in(const std::string& from, const std::string& to) {
  thaw::copy_in(files_of(*backend_, options_), from, to);
}

void Sandbox::copy_out(const std::string& from, const std::string& to) {
  auto room = options_.disk_bytes + options_.memory_bytes + file_size(backend_->base().image.get());
  for (const auto& mount : backend_->base().mounts) room += file_size(mount.get());
  thaw::copy_out(files_of(*backend_, options_), from, to, room);
}

Upload Sandbox::upload(const std::string& path, std::uint32_t mode) {
  return {files_of(*backend_, options_).create({.path = path, .mode = mode}), cannot("write", path)};
}

void Sandbox::download(const std::string& path, const std::function<bool(std::string_view)>& take) {
  files_of(*backend_, options_).read(path, take);
}

FileInfo Sandbox::file_info(const std::string& path) { return files_of(*backend_, options_).inspect(path, 0).front(); }

std::vector<FileInfo> Sandbox::list(const std::string& folder, unsigned depth) {
  return files_of(*backend_, options_).inspect(folder, std::max(depth, 1U));
}

void Sandbox::remove(const std::string& path) { files_of(*backend_, options_).remove(path); }
void Sandbox::rename(const std::string& from, const std::string& to) { files_of(*backend_, options_).rename(from, to); }
Watch Sandbox::watch(const std::string& folder, bool recursive) {
  return files_of(*backend_, options_).watch(folder, recursive);
}

}  // namespace thaw
