#include "base/flow.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/units.h"

namespace thaw {

Flow::Flow(std::string_view first, std::uint64_t limit) : left_{limit} { waiting_.push(first); }

std::size_t Flow::read_from(int socket) {
  if (!wants_to_read()) return 0;
  std::array<char, 64 * kKiB> buffer;  // NOLINT(*-member-init): filled by the call.
  const auto count = ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  const auto size = static_cast<std::size_t>(std::max<ssize_t>(count, 0)), taken = std::min(size, left_);
  ended_ = size == 0 || taken < size;
  read_failed_ = count < 0;
  left_ -= taken;
  waiting_.push({buffer.data(), taken});
  return taken;
}

void Flow::write_to(int socket) {
  if (wants_to_write()) {
    const auto count = ::send(socket, waiting_.view().data(), waiting_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOMEM)) return;
    write_failed_ = count < 0;
    ended_ = ended_ || write_failed_;
    waiting_.pop(count < 0 ? waiting_.size() : static_cast<std::size_t>(count));
  }
  if (is_over()) ::shutdown(socket, SHUT_WR);
}

}  // namespace thaw
