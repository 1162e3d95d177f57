#include "sandbox/images/packer/step.h"

#include <climits>

#include "base/io.h"
#include "base/timeline.h"
#include "guest/protocol/files.h"
#include "sandbox/images/pack_request.h"

namespace thaw::images {
namespace {

using Kind = exec::Change::Kind;

constexpr std::size_t kLargestChange = 3 * PATH_MAX;

void put(Tree& tree, const exec::FileStatus& status, const Stream& contents) {
  if ((status.mode & S_IFMT) == 0) throw RequestError{"a step's changes are damaged"};
  const auto time = to_timespec(status.modified_ns);
  const Attributes attributes{status.mode, status.uid, status.gid, time.tv_sec,
                              static_cast<std::uint32_t>(time.tv_nsec)};
  if (S_ISLNK(status.mode)) {
    tree.add(status.path, attributes, status.target.size(), stream_of(status.target));
  } else {
    tree.add(status.path, attributes, S_ISREG(status.mode) ? status.size : 0, contents);
  }
}

}  // namespace

void add_step(Tree& tree, int file) {
  std::uint64_t position = 0;
  const Stream contents = [&](std::span<char> buffer) {
    read_at(file, std::as_writable_bytes(buffer), position);
    position += buffer.size();
    return buffer.size();
  };
  const auto take = [&](std::size_t size) {
    if (size > kLargestChange) throw RequestError{"a step's changes are damaged"};
    std::string bytes(size, '\0');
    contents(bytes);
    return bytes;
  };
  if (take(kStepHeader.size()) != kStepHeader)
    throw RequestError{"a cached step is damaged; build without the cache, or run thaw gc --all"};
  tree.begin_layer();
  const auto is_over = [&, end = file_size(file)] { return position >= end; };
  while (!is_over()) {
    const auto [kind, status] = decode<exec::Change>(take(decode<std::uint32_t>(take(sizeof(std::uint32_t)))));
    if (kind > Kind::kHardLink || status.path.find('\0') != std::string::npos)
      throw RequestError{"a step's changes are damaged"};
    if (kind == Kind::kRemove || kind == Kind::kReplace) tree.white_out(status.path);
    if (kind == Kind::kHardLink) tree.add_hard_link(status.path, status.target);
    if (kind == Kind::kPut || kind == Kind::kReplace) put(tree, status, contents);
  }
}

}  // namespace thaw::images
