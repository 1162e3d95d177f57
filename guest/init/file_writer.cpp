#include "guest/init/file_writer.h"

#include <fcntl.h>
#include <sys/fsuid.h>
#include <sys/stat.h>

#include "base/io.h"

namespace thaw::init {
namespace {

// While this lives, the init has only the user's rights over files, so that no planted link leads it further.
class ActingAs {
 public:
  explicit ActingAs(exec::User user) {
    ::setfsgid(user.gid);
    ::setfsuid(user.uid);
  }
  ActingAs(const ActingAs&) = delete;
  ActingAs& operator=(const ActingAs&) = delete;
  ~ActingAs() {
    ::setfsuid(0);
    ::setfsgid(0);
  }
};

// A folder that cannot be made shows when the file is opened.
void make_parents(const std::string& path) {
  for (auto slash = path.find('/', 1); slash != std::string::npos; slash = path.find('/', slash + 1)) {
    ::mkdir(path.substr(0, slash).c_str(), 0755);
  }
}

UniqueFd create(const exec::WriteFile& request) {
  const ActingAs user{request.user};
  make_parents(request.path);
  // A pipe or a device could block the init.
  auto file = open_file(request.path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY, request.mode & 0777);
  struct stat status{};
  check(::fstat(file.get(), &status), "fstat");
  if (!S_ISREG(status.st_mode)) throw std::system_error{EINVAL, std::generic_category()};
  return file;
}

}  // namespace

FileWriter::FileWriter(const exec::WriteFile& request, Replies replies) : replies_{replies}, file_{create(request)} {}

void FileWriter::on_input(std::string_view data) {
  while (file_ && !data.empty()) {
    const auto count = ::write(file_.get(), data.data(), data.size());
    if (count <= 0) {
      finish(count < 0 ? errno : EIO);
      return;
    }
    data.remove_prefix(static_cast<std::size_t>(count));
    replies_.input_consumed(static_cast<std::size_t>(count));
  }
}

void FileWriter::finish(int error) {
  if (!file_) return;
  file_.reset();
  replies_.send(exec::Done{error});
}

}  // namespace thaw::init
