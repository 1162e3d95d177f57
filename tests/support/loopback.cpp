#include "tests/support/loopback.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/io.h"

namespace thaw::test {
namespace {

constexpr std::chrono::minutes kReadTimeout{2};

sockaddr_in loopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

UniqueFd new_socket() { return UniqueFd{check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")}; }

}  // namespace

SilentServer::SilentServer() : socket_{new_socket()} {
  auto address = loopback(0);
  socklen_t size = sizeof address;
  check(::bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
  check(::listen(socket_.get(), SOMAXCONN), "listen");
  check(::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  port_ = ntohs(address.sin_port);
}

std::string SilentServer::address() const { return concat("127.0.0.1:", port_); }

bool SilentServer::has_client() const { return is_readable(socket_.get()); }

UniqueFd SilentServer::accept() const {
  if (!becomes_readable(socket_.get(), Clock::now() + kReadTimeout)) throw std::logic_error{"nobody has connected"};
  return UniqueFd{check(::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept")};
}

UniqueFd connect_to_loopback(std::uint16_t port) {
  auto socket = new_socket();
  const auto address = loopback(port);
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) < 0) socket.reset();
  return socket;
}

std::string receive(int socket, std::string_view end) {
  std::string received;
  for (char byte = 0; end.empty() || !received.ends_with(end); received += byte) {
    if (!becomes_readable(socket, Clock::now() + kReadTimeout))
      throw std::logic_error{"nothing came after " + quote(received)};
    if (::recv(socket, &byte, 1, 0) <= 0) break;
  }
  return received;
}

}  // namespace thaw::test
