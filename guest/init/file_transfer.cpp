#include "guest/init/file_transfer.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/io.h"

namespace thaw::init {
namespace {

using Kind = exec::Entry::Kind;

UniqueFd open_regular(const std::string& path, int flags, mode_t mode = 0) {
  auto file = open_file(path, flags | O_NONBLOCK | O_NOCTTY, mode);
  const auto status = stat_of(file.get());
  if (!S_ISREG(status.st_mode))
    throw std::system_error{S_ISDIR(status.st_mode) ? EISDIR : EINVAL, std::generic_category()};
  return file;
}

// One that is read-only, or running, gives way.
UniqueFd create(const std::string& path, mode_t mode) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
    const UniqueFd old{::open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)};
    if (!old && (errno == EACCES || errno == ETXTBSY)) ::unlink(path.c_str());
  }
  return open_regular(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

void make_folder(const exec::Entry& entry) {
  // Its owner has yet to fill it.
  if (::mkdir(entry.path.c_str(), (entry.mode & 0777) | 0700) < 0 && errno != EEXIST) throw_errno("mkdir");
  open_file(entry.path, O_PATH | O_DIRECTORY);
}

}  // namespace

void make_parents(const std::string& path) {
  for (auto slash = path.find('/', 1); slash != std::string::npos; slash = path.find('/', slash + 1)) {
    ::mkdir(path.substr(0, slash).c_str(), 0755);
  }
}

FileWriter::FileWriter(const exec::WriteFile& request, Replies replies)
    : Operation{replies}, modified_ns_{request.entry.modified_ns} {
  const auto& entry = request.entry;
  const ActingAs user{request.user};
  make_parents(entry.path);
  if (entry.kind == Kind::kFile) {
    file_ = create(entry.path, entry.mode & 0777);
    ::fchmod(file_.get(), entry.mode & 0777);  // One that is another user's keeps its mode.
    return;
  }
  if (entry.kind == Kind::kFolder) {
    make_folder(entry);
  } else {
    ::unlink(entry.path.c_str());
    check(::symlink(entry.target.c_str(), entry.path.c_str()), "symlink");
  }
  finish(exec::Done{});
}

void FileWriter::on_input(std::string_view data) {
  while (!data.empty()) {
    const auto count = ::write(file_.get(), data.data(), data.size());
    if (count <= 0) {
      finish(exec::Done{count < 0 ? errno : EIO});
      return;
    }
    data.remove_prefix(static_cast<std::size_t>(count));
    replies().input_consumed(static_cast<std::size_t>(count));
  }
}

// Closed before the answer, since a file that is open for writing cannot be run.
void FileWriter::on_input_end() {
  if (modified_ns_) {
    const std::array times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, to_timespec(*modified_ns_)};
    ::futimens(file_.get(), times.data());
  }
  file_.reset();
  finish(exec::Done{});
}

FileReader::FileReader(const exec::ReadFile& request, Replies replies) : Operation{replies} {
  const ActingAs user{request.user};
  file_ = open_regular(request.path, O_RDONLY);
}

// A piece for each round, so that everything else goes on meanwhile.
void FileReader::watch(Poller& poller) {
  if (!replies().has_credit()) return;
  std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by the read.
  const auto count = ::read(file_.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    finish(exec::Done{count < 0 ? errno : 0});
    return;
  }
  replies().send_data(exec::Type::kStdout, {buffer.data(), static_cast<std::size_t>(count)});
  poller.go_round_again();
}

}  // namespace thaw::init
