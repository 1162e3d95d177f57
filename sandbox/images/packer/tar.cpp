#include "sandbox/images/packer/tar.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>

#include "base/error.h"

namespace thaw::images {
namespace {

constexpr std::string_view kWhiteout = ".wh.", kReserved = ".wh..wh.", kOpaque = ".wh..wh..opq";

std::string_view or_empty(const char* text) { return text == nullptr ? "" : text; }

Attributes attributes_of(archive_entry* entry, std::string_view path) {
  const auto id = [&](la_int64_t number) {
    if (number < 0 || number >= UINT32_MAX) throw RequestError{quote(path), " has the impossible owner ", number};
    return static_cast<std::uint32_t>(number);
  };
  return {.mode = ::archive_entry_mode(entry),
          .uid = id(::archive_entry_uid(entry)),
          .gid = id(::archive_entry_gid(entry)),
          .seconds = ::archive_entry_mtime(entry),
          .nanoseconds = static_cast<std::uint32_t>(std::clamp(::archive_entry_mtime_nsec(entry), 0L, 999'999'999L))};
}

// Returns false for an ordinary entry.
bool apply_whiteout(Tree& tree, std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  const auto folder = path.substr(0, path.rfind('/') + 1), name = path.substr(folder.size());
  if (concat('/', folder).find(concat('/', kReserved)) != std::string::npos) return true;  // AUFS's own files.
  if (!name.starts_with(kWhiteout)) return false;
  const auto hidden = name.substr(kWhiteout.size());
  if (hidden.empty() || hidden == "." || hidden == "..")
    throw RequestError{"the whiteout ", quote(path), " names no file"};
  if (name == kOpaque) {
    tree.make_opaque(folder);
  } else {
    tree.white_out(concat(folder, hidden));
  }
  return true;
}

void add_entry(Tree& tree, const ArchiveReader& reader, archive_entry* entry, std::string_view path) {
  if (const char* target = ::archive_entry_hardlink(entry)) return tree.add_hard_link(path, target);
  const auto attributes = attributes_of(entry, path);
  if (S_ISLNK(attributes.mode)) {
    const auto target = or_empty(::archive_entry_symlink(entry));
    tree.add(path, attributes, target.size(), stream_of(std::string{target}));
  } else if (S_ISREG(attributes.mode)) {
    tree.add(path, attributes, static_cast<std::uint64_t>(::archive_entry_size(entry)),
             [&](std::span<char> buffer) { return reader.read(buffer); });
  } else {
    tree.add(path, attributes);
  }
}

}  // namespace

void add_tar(Tree& tree, Stream stream, TarKind kind, ByteBudget& budget) {
  const auto plain =
      watched(decompressed(std::move(stream)), [&](std::string_view part) { budget.spend(part.size()); });
  const ArchiveReader reader{plain, [](archive* handle) {
                               ::archive_read_support_format_tar(handle);
                               ::archive_read_support_format_empty(handle);
                             }};
  tree.begin_layer();
  while (auto* entry = reader.next()) {
    const auto path = or_empty(::archive_entry_pathname(entry));
    if (kind == TarKind::kPlain || !apply_whiteout(tree, path)) add_entry(tree, reader, entry, path);
  }
  const bool has_marker = ::archive_filter_bytes(reader.get(), 0) > ::archive_read_header_position(reader.get());
  if (kind == TarKind::kPlain && !has_marker) throw RequestError{"the archive is damaged: it ends early"};
  drain(plain);  // The checksums come last.
}

}  // namespace thaw::images
