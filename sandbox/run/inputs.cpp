#include "sandbox/run/inputs.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/codec.h"
#include "base/error.h"
#include "base/io.h"
#include "base/units.h"
#include "sandbox/model/masker.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;
using Entry = Input::Entry;

constexpr std::uint32_t kFileMode = 0644, kPermissions = 0777;

// Ends with the name that the copy gets, or with "/." for a folder that has none.
std::string source_of(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  const auto name = fs::path{path}.filename();
  return path == "." || name.empty() || name == ".." ? path + "/." : path;
}

class Walk {
 public:
  Walk(const Variables& secrets, std::uint64_t room) : secrets_{secrets}, digest_{secrets}, room_{room} {}

  void visit(const fs::path& host, const std::string& path) {
    const auto status = path.empty() ? fs::status(host) : fs::symlink_status(host);
    const auto mode = static_cast<std::uint32_t>(status.permissions()) & kPermissions;
    if (!fs::is_symlink(status)) times_.add(encode(fs::last_write_time(host).time_since_epoch().count()));
    if (fs::is_regular_file(status)) {
      visit_file(host, {.path = path, .mode = mode});
    } else if (fs::is_symlink(status)) {
      const std::string target = fs::read_symlink(host);
      add({.kind = Entry::Kind::kLink, .path = path, .data = target}, target);
    } else if (fs::is_directory(status)) {
      add({.kind = Entry::Kind::kFolder, .path = path, .mode = mode}, "");
      for (const auto& name : list_folder(host)) visit(host / name, concat(path, '/', name));
    }
  }

  void add(Entry entry, std::string_view identity) {
    constexpr std::uint64_t kEntryBytes = 64;
    digest_.add_field(static_cast<std::uint64_t>(entry.kind));
    digest_.add_field(entry.path);
    digest_.add_field(entry.mode);
    digest_.add_field(identity);
    // A record could only hold it masked, and then a replay would differ.
    keeps_ = keeps_ && !has_secret(entry.data) && !has_secret(entry.path);
    if (spend(kEntryBytes + entry.path.size())) entries_.push_back(std::move(entry));
  }

  // Returns the room that is left.
  std::uint64_t finish(Input& input) {
    input.digest = digest_.finish();
    input.times = times_.finish();
    if (keeps_) input.entries = std::move(entries_);
    return keeps_ ? room_ - spent_ : room_;
  }

 private:
  void visit_file(const fs::path& host, Entry entry) {
    const auto file = open_file(host, O_RDONLY | O_NONBLOCK);
    Digest contents{secrets_};
    while (const auto count = read_some(file.get(), buffer_)) {
      contents.add({buffer_.data(), count});
      if (spend(count)) entry.data.append(buffer_.data(), count);
    }
    add(std::move(entry), contents.finish());
  }

  bool spend(std::uint64_t bytes) {
    spent_ += bytes;
    keeps_ = keeps_ && spent_ <= room_;
    return keeps_;
  }

  bool has_secret(const std::string& text) const { return !secrets_.empty() && mask(text, secrets_) != text; }

  const Variables& secrets_;
  Digest digest_, times_;
  std::uint64_t room_, spent_ = 0;
  bool keeps_ = true;
  std::vector<Entry> entries_;
  std::vector<char> buffer_ = std::vector<char>(64 * kKiB);
};

void check_input(const InputFile& file) {
  if (file.contents) {
    if (file.guest_path.empty()) throw RequestError{"an input file has contents but no name; give its guest path"};
    return;
  }
  const auto* path = file.host_path.c_str();
  struct stat status{};
  if (::stat(path, &status) < 0 || ::access(path, R_OK) < 0) {
    throw RequestError{"`files`: cannot read ", quote(path), ": ", describe_errno(errno), "; check the path"};
  }
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) {
    throw RequestError{"`files`: ", quote(path), " is not a file or a folder; send a stream on standard input"};
  }
}

// Whatever is missing of it will be made, so the nearest part that exists decides.
void check_out_folder(const std::string& out) {
  auto folder = fs::absolute(out);
  while (::access((folder / ".").c_str(), W_OK | X_OK) < 0) {
    if (errno != ENOENT || !folder.has_relative_path()) {
      throw RequestError{"`out`: cannot write to ", quote(out), ": ", describe_errno(errno),
                         "; give a writable folder"};
    }
    folder = folder.parent_path();
  }
}

// The user can make those within the working folder.
void provide_parent(Sandbox& sandbox, const std::string& path) {
  if (path.starts_with('/')) sandbox.provide_folder(path.substr(0, path.rfind('/') + 1));
}

// Follows the rule of `Sandbox::copy_in`.
std::string destination(Sandbox& sandbox, const Input& input) {
  const auto& to = input.guest_path;
  if (input.name.empty() || input.name == ".") return to.empty() ? "." : to;
  if (to.empty() || to.ends_with('/')) return to + input.name;
  return sandbox.is_folder(to) ? concat(to, '/', input.name) : to;
}

// The guest makes the folders and links, so that nothing from a record is ever unpacked on the host.
void unpack(Sandbox& sandbox, const std::string& root, const std::vector<Entry>& entries) {
  for (const auto& entry : entries) {
    const auto path = root + entry.path;
    switch (entry.kind) {
      case Entry::Kind::kFile: sandbox.write_file(path, entry.data, entry.mode & kPermissions); break;
      case Entry::Kind::kFolder: sandbox.make_folder(path, entry.mode & kPermissions); break;
      case Entry::Kind::kLink: sandbox.make_link(path, entry.data); break;
    }
  }
}

}  // namespace

void check_host_paths(const Request& request) {
  for (const auto& file : request.files) check_input(file);
  if (!request.command.out.empty()) check_out_folder(request.command.out);
}

void copy_inputs(const Sandbox& sandbox, const Request& request) {
  if (request.files.empty()) return;
  auto owner = sandbox.with({.user = request.command.user, .workdir = request.command.workdir});
  for (const auto& file : request.files) {
    if (file.contents) {
      provide_parent(owner, file.guest_path);
      owner.write_file(file.guest_path, *file.contents, kFileMode);
    } else {
      owner.copy_in(source_of(file.host_path), file.guest_path.empty() ? "./" : file.guest_path);
    }
  }
}

std::vector<Input> examine_inputs(const std::vector<InputFile>& files, const Variables& secrets,
                                  std::uint64_t keep_bytes) {
  std::vector<Input> inputs;
  for (const auto& file : files) {
    check_input(file);
    auto& input = inputs.emplace_back(Input{.guest_path = file.guest_path});
    Walk walk{secrets, keep_bytes};
    if (file.contents) {
      walk.add({.mode = kFileMode}, digest_of(*file.contents, secrets));
      walk.finish(input);
      input.entries = {{.mode = kFileMode, .data = *file.contents}};
      continue;
    }
    input.name = fs::path{source_of(file.host_path)}.filename();
    input.host_path = fs::absolute(file.host_path);
    try {
      walk.visit(file.host_path, "");
    } catch (const fs::filesystem_error& error) {
      throw RequestError{"`files`: cannot read ", quote(error.path1().string()), ": ", error.code().message()};
    } catch (const std::system_error& error) {
      throw RequestError{"`files`: ", error.what()};
    }
    keep_bytes = walk.finish(input);
  }
  return inputs;
}

void restore_input(Sandbox& sandbox, const Input& input) {
  const auto root = destination(sandbox, input);
  provide_parent(sandbox, root);
  if (input.entries) return unpack(sandbox, root, *input.entries);
  sandbox.copy_in(fs::is_directory(input.host_path) ? input.host_path + "/." : input.host_path, root);
}

}  // namespace thaw
