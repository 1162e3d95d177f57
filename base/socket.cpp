#include "base/socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "base/error.h"

namespace thaw {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(Datagram::kMaxFds * sizeof(int))> bytes{};
};

bool peer_has_gone() { return errno == EPIPE || errno == ECONNRESET; }

UniqueFd stream_socket() {
  return UniqueFd{check(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "making a socket")};
}

int call_with_address(int (*call)(int, const sockaddr*, socklen_t), int socket, const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    return -1;
  }
  path.copy(address.sun_path, path.size());
  return call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace

SocketPair::SocketPair(int type) {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()), "making a socket pair");
  ours.reset(ends[0]);
  theirs.reset(ends[1]);
}

UniqueFd listen_unix(const std::string& path) {
  auto socket = stream_socket();
  if (call_with_address(::bind, socket.get(), path) < 0) throw_errno("cannot listen on ", quote(path));
  check(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

UniqueFd connect_unix(const std::string& path) {
  UniqueFd socket{::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  if (socket && call_with_address(::connect, socket.get(), path) < 0) socket.reset();
  return socket;
}

UniqueFd listen_abstract(const std::string& name) {
  UniqueFd socket{check(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "making a socket")};
  if (call_with_address(::bind, socket.get(), '\0' + name) < 0) {
    if (errno == EADDRINUSE) return {};
    throw_errno("cannot listen on @", name);
  }
  check(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

UniqueFd connect_abstract(const std::string& name) {
  UniqueFd socket{check(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "making a socket")};
  if (retry_interrupted([&] { return call_with_address(::connect, socket.get(), '\0' + name); }) == 0) return socket;
  if (errno != ECONNREFUSED) throw_errno("cannot connect to @", name);
  return {};
}

bool peer_is_this_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

bool send_all(int socket, std::string_view data) {
  while (!data.empty()) {
    const auto count = retry_interrupted([&] { return ::send(socket, data.data(), data.size(), MSG_NOSIGNAL); });
    if (count < 0 && peer_has_gone()) return false;
    data.remove_prefix(static_cast<std::size_t>(check(count, "sending")));
  }
  return true;
}

bool send_datagram(int socket, std::string_view data, std::span<const int> fds) {
  if (data.size() > Datagram::kMaxBytes || fds.size() > Datagram::kMaxFds)
    throw RequestError{"the message is too large"};
  iovec part{.iov_base = const_cast<char*>(data.data()), .iov_len = data.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  if (!fds.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    auto* header = reinterpret_cast<cmsghdr*>(control.bytes.data());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  const auto count = retry_interrupted([&] { return ::sendmsg(socket, &message, MSG_NOSIGNAL); });
  if (count < 0 && peer_has_gone()) return false;
  check(count, "sending a message");
  return true;
}

std::optional<Datagram> receive_datagram(int socket) {
  std::array<char, Datagram::kMaxBytes> buffer;  // NOLINT(*-member-init): filled by the call.
  iovec part{.iov_base = buffer.data(), .iov_len = buffer.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  const auto receive = [&] { return ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC); };
  auto count = retry_interrupted(receive);
  // A peer that left messages unread causes one such error, ahead of what it had sent.
  if (count < 0 && errno == ECONNRESET) count = retry_interrupted(receive);
  check(count, "receiving a message");

  Datagram datagram{.data = {buffer.data(), static_cast<std::size_t>(count)}, .fds = {}};
  for (auto* header = CMSG_FIRSTHDR(&message); header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; at < header->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      datagram.fds.emplace_back(fd);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0 && datagram.fds.size() < Datagram::kMaxFds) {
    throw_system_error(EMFILE, "receiving a message");
  }
  if ((message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0) throw RequestError{"a message did not arrive whole"};
  if (count == 0) return std::nullopt;
  return datagram;
}

}  // namespace thaw
