#include "sandbox/images/fingerprint.h"

#include <xxhash.h>

#include "base/codec.h"
#include "base/io.h"
#include "base/timeline.h"

namespace thaw {
namespace {

class Examiner {
 public:
  explicit Examiner(FileId left_out) : left_out_{std::move(left_out)} {}

  // The depth is bounded by the length of a path.
  std::string examine(const std::string& path) {
    struct stat status{};
    if (::lstat(path.c_str(), &status) < 0 && errno != ENOENT) throw_errno("--mount: cannot read ", quote(path));
    if (!device_) device_ = status.st_dev;
    if (FileId{status.st_dev, status.st_ino} == left_out_) return {};
    if (status.st_dev != device_ && S_ISDIR(status.st_mode) && shows_kernel_state(path)) return {};
    newest_change_ns = std::max(newest_change_ns, to_nanoseconds(status.st_ctim));
    const auto facts =
        encode(status.st_dev, status.st_ino, status.st_mode, status.st_size, status.st_mtim, status.st_ctim);
    return S_ISDIR(status.st_mode) ? examine_entries(path, facts) : facts;
  }

  std::int64_t newest_change_ns = 0;

 private:
  std::string examine_entries(const std::string& folder, std::string facts) {
    for (const auto& name : list_folder(folder)) facts += encode(name, examine(concat(folder, '/', name)));
    const auto hash = XXH3_128bits(facts.data(), facts.size());
    return concat(hex(hash.high64), hex(hash.low64));
  }

  FileId left_out_;
  std::optional<dev_t> device_;
};

}  // namespace

Fingerprint fingerprint_of(const std::string& folder, FileId left_out) {
  Examiner examiner{left_out};
  auto digits = examiner.examine(folder);
  return {std::move(digits), examiner.newest_change_ns};
}

}  // namespace thaw
