#include "sandbox/files/guest_files.h"

namespace thaw {

std::string cannot(std::string_view verb, std::string_view guest_path) {
  return concat("cannot ", verb, ' ', quote(guest_path), " in the sandbox");
}

std::unique_ptr<Operation> GuestFiles::create(exec::Entry entry) const {
  entry.path = place_.path_of(entry.path);
  return std::make_unique<Operation>(session_, exec::WriteFile{std::move(entry), place_.user});
}

void GuestFiles::write(const exec::Entry& entry, std::string_view contents) const {
  const auto file = create(entry);
  file->write(contents);
  file->close_input();
  file->finish(cannot("write", entry.path));
}

bool GuestFiles::read(const std::string& path, const Sink<std::string_view>& sink) const {
  Operation operation{session_, exec::ReadFile{place_.path_of(path), place_.user}};
  while (const auto piece = operation.read()) {
    if (!sink(piece->data)) return false;
  }
  operation.finish(cannot("read", path));
  return true;
}

bool GuestFiles::walk(exec::Walk request, const Sink<exec::Entry>& sink) const {
  const auto what = cannot("read", request.path);
  request.path = place_.path_of(request.path);
  request.user = place_.user;
  Operation operation{session_, request};
  while (const auto piece = operation.read()) {
    for (Decoder decoder{piece->data}; !decoder.rest().empty();) {
      exec::Entry entry;
      try {
        decoder(entry);
      } catch (const BadInput&) {
        throw GuestError{EPROTO, what};
      }
      if (!sink(std::move(entry))) return false;
    }
  }
  operation.finish(what);
  return true;
}

bool GuestFiles::is_folder(const std::string& path) const {
  bool found = false;
  try {
    walk({.path = path, .recursive = false}, [&](const exec::Entry& entry) {
      found = entry.kind == exec::Entry::Kind::kFolder;
      return false;
    });
  } catch (const GuestError&) {  // NOLINT(bugprone-empty-catch): whoever goes on to use the path is told why.
  }
  return found;
}

}  // namespace thaw
