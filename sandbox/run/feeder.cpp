#include "sandbox/run/feeder.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>

#include "base/error.h"
#include "base/quiet_thread.h"
#include "base/units.h"
#include "guest/protocol.h"

namespace thaw {

bool may_have_input(int fd) {
  struct stat status{};
  if (fd < 0 || ::fstat(fd, &status) < 0) return false;
  if (S_ISDIR(status.st_mode)) throw RequestError{"cannot read the input: it is a directory"};
  if (S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 3)) return false;
  // `nohup` leaves standard input open for writing only.
  return (::fcntl(fd, F_GETFL) & O_ACCMODE) != O_WRONLY;
}

std::size_t read_input(int fd, std::span<char> buffer, const Event& stop) {
  while (true) {
    std::array waits{pollfd{fd, POLLIN, 0}, pollfd{stop.fd(), POLLIN, 0}};
    check(retry_interrupted([&] { return ::poll(waits.data(), waits.size(), -1); }), "waiting for input");
    if (waits[1].revents != 0) return 0;
    const auto count = ::read(fd, buffer.data(), buffer.size());
    if (count >= 0) return static_cast<std::size_t>(count);
    if (errno == EBADF) return 0;
    if (errno != EAGAIN && errno != EINTR) throw RequestError{"cannot read the input: ", describe_errno(errno)};
  }
}

void Transcript::add(std::string_view data) {
  digest_.add(data);
  size_ += data.size();
  if (size_ <= keep_bytes_) text_ += data;
}

Feeder::Feeder(Process& process, std::string_view head, int fd, Transcript* transcript)
    : process_{process}, transcript_{transcript} {
  // Past its first credit, the command may want its output read before it takes the rest.
  if (fd < 0 && head.size() <= exec::kInputWindow) {
    feed(head, fd);
  } else {
    thread_ = start_quiet_thread([=, this] { feed(head, fd); });
  }
}

Feeder::~Feeder() {
  if (!thread_.joinable()) return;
  stop_.raise();
  try {
    // Only the command's end frees a write that it is not reading.
    process_.signal(SIGKILL);
    process_.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another error is on its way out.
  }
  thread_.join();
}

void Feeder::finish() {
  stop_.raise();
  if (thread_.joinable()) thread_.join();
  if (error_) std::rethrow_exception(error_);
}

bool Feeder::pass(std::string_view data) {
  if (transcript_ != nullptr) transcript_->add(data);
  return data.empty() || process_.write(data);
}

void Feeder::feed(std::string_view head, int fd) {
  try {
    std::array<char, 64 * kKiB> buffer;  // NOLINT(*-member-init): filled by each read.
    for (bool open = pass(head) && fd >= 0; open;) {
      const auto count = read_input(fd, buffer, stop_);
      open = count != 0 && pass({buffer.data(), count});
    }
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  process_.close_input();
}

}  // namespace thaw
