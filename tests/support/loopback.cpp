#include "tests/support/loopback.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/error.h"

namespace thaw::test {
namespace {

constexpr int kPatienceMs = 120'000;

sockaddr_in loopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

UniqueFd new_socket() { return UniqueFd{check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")}; }

bool is_readable(int socket, int patience_ms) {
  pollfd wait{.fd = socket, .events = POLLIN, .revents = 0};
  return ::poll(&wait, 1, patience_ms) > 0;
}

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

bool SilentServer::has_visitor() const { return is_readable(socket_.get(), 0); }

UniqueFd SilentServer::accept() const {
  if (!is_readable(socket_.get(), kPatienceMs)) throw std::logic_error{"nobody has connected"};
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
    if (!is_readable(socket, kPatienceMs)) throw std::logic_error{"nothing came after " + quote(received)};
    if (::recv(socket, &byte, 1, 0) <= 0) break;
  }
  return received;
}

}  // namespace thaw::test
