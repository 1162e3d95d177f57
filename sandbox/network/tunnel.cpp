#include "sandbox/network/tunnel.h"

#include <sys/socket.h>

#include "base/socket.h"
#include "guest/protocol/tunnel.h"

namespace thaw::net {
namespace {

// A snapshot may hold the guest for a while.
constexpr timeval kDialTimeout{.tv_sec = 120, .tv_usec = 0};

// Reads no byte past the two frames, whose sizes are known.
int await_answer(int socket) {
  const auto hello = exec::pack(0, exec::Hello{}), success = exec::pack(1, exec::Done{});
  const auto header = hello + success.substr(0, sizeof(exec::Header));
  std::string answer(hello.size() + success.size(), '\0');
  for (std::size_t size = 0; size < answer.size();) {
    const auto count = retry_interrupted([&] { return ::recv(socket, &answer[size], answer.size() - size, 0); });
    if (count <= 0) return count < 0 && errno == EAGAIN ? ETIMEDOUT : ECONNRESET;
    size += static_cast<std::size_t>(count);
  }
  return answer.starts_with(header) ? decode<exec::Done>(answer.substr(header.size())).error : EPROTO;
}

void set_timeout(int socket, timeval time) { ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time); }

}  // namespace

UniqueFd open_tunnel(const JoinToInit& join, std::uint16_t port) {
  SocketPair pair{SOCK_STREAM};
  send_all(pair.ours.get(), exec::pack(1, exec::Tunnel{port}));
  join(pair.theirs.get());
  pair.theirs.reset();
  if (port != 0) set_timeout(pair.ours.get(), kDialTimeout);
  if (const int error = await_answer(pair.ours.get()); error != 0) {
    throw FileError{error, concat("cannot reach the port ", port, " in the sandbox")};
  }
  set_timeout(pair.ours.get(), {});
  return std::move(pair.ours);
}

}  // namespace thaw::net
