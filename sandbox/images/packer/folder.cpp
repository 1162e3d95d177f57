#include "sandbox/images/packer/folder.h"

#include <fcntl.h>

#include <array>
#include <climits>

#include "base/error.h"
#include "base/io.h"

namespace thaw::images {
namespace {

// A file that is held, but not opened. All that is asked of it is asked through the descriptor, so that nothing can
// take its place in between.
struct Held {
  Held(int folder, const std::string& name, std::string whole_path)
      : path{std::move(whole_path)}, fd{::openat(folder, name.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC)} {
    if (fd ? ::fstat(fd.get(), &status) < 0 : errno != ENOENT) throw_errno("cannot read ", quote(path));
  }

  std::string alias() const { return concat("/proc/self/fd/", fd.get()); }
  UniqueFd open() const {
    return UniqueFd{check(::open(alias().c_str(), O_RDONLY | O_CLOEXEC), "cannot read ", quote(path))};
  }

  std::string path;
  UniqueFd fd;
  struct stat status{};
};

class Copier {
 public:
  Copier(Tree& tree, dev_t device, const PackRequest& request, Progress& progress)
      : tree_{tree}, device_{device}, request_{request}, progress_{progress} {}

  void add(const Held& file) {
    const auto& status = file.status;
    const Attributes attributes{.mode = status.st_mode,
                                .uid = status.st_uid,
                                .gid = status.st_gid,
                                .seconds = status.st_mtim.tv_sec,
                                .nanoseconds = static_cast<std::uint32_t>(status.st_mtim.tv_nsec)};
    progress_.advance(0);
    if (!S_ISDIR(status.st_mode) && status.st_nlink > 1) {
      const auto [first, is_new] = first_names_.try_emplace({status.st_dev, status.st_ino}, file.path);
      if (!is_new) return tree_.add_hard_link(file.path, first->second);
    }
    if (S_ISREG(status.st_mode)) {
      const auto contents = file.open();
      tree_.add(file.path, attributes, static_cast<std::uint64_t>(status.st_size),
                watched(stream_of(contents.get()), [&](std::string_view part) { progress_.advance(part.size()); }));
    } else if (S_ISLNK(status.st_mode)) {
      const auto target = target_of(file);
      tree_.add(file.path, attributes, target.size(), stream_of(target));
    } else {
      tree_.add(file.path, attributes);
    }
    if (S_ISDIR(status.st_mode) && is_entered(file)) add_children(file);
  }

 private:
  bool is_entered(const Held& folder) const {
    if (std::pair{folder.status.st_dev, folder.status.st_ino} == request_.left_out) return false;
    return folder.status.st_dev == device_ ||
           (request_.kind == PackRequest::Kind::kMount && !shows_kernel_state(folder.alias()));
  }

  void add_children(const Held& folder) {
    folder.open();  // For a refusal that names it.
    for (const auto& name : list_folder(folder.alias())) {
      const Held child{folder.fd.get(), name, concat(folder.path, '/', name)};
      if (child.fd) add(child);
    }
  }

  static std::string target_of(const Held& link) {
    std::string target(PATH_MAX, '\0');
    const auto size = check(::readlinkat(link.fd.get(), "", target.data(), PATH_MAX), "cannot read ", quote(link.path));
    target.resize(static_cast<std::size_t>(size));
    return target;
  }

  Tree& tree_;
  dev_t device_;
  const PackRequest& request_;
  Progress& progress_;
  std::map<std::pair<dev_t, ino_t>, std::string> first_names_;
};

}  // namespace

void add_folder(Tree& tree, int folder, const PackRequest& request, Progress& progress) {
  const Held top{folder, ".", "."};
  if (!top.fd) throw RequestError{"the folder has been removed"};
  Copier{tree, top.status.st_dev, request, progress}.add(top);
}

UniqueFd open_beneath(int folder, std::string_view path) {
  Held at{folder, ".", std::string{path}};
  for (auto rest = path; !rest.empty();) {
    const std::string name{rest.substr(0, rest.find('/'))};
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    if (name == "..") throw RequestError{"the path ", quote(path), " escapes from its folder"};
    at = Held{at.fd.get(), name, at.path};
    if (!at.fd) return {};
    if (S_ISLNK(at.status.st_mode)) throw RequestError{quote(path), " leads through a link, which is not followed"};
  }
  if (!S_ISREG(at.status.st_mode)) throw RequestError{quote(path), " is no regular file"};
  return at.open();
}

}  // namespace thaw::images
