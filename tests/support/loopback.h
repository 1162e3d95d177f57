#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/unique_fd.h"

// A read from any of these sockets gives up after two minutes.
namespace thaw::test {

// Listens on a free port of loopback, and answers nothing by itself.
class SilentServer {
 public:
  SilentServer();
  std::uint16_t port() const { return port_; }
  std::string address() const;
  bool has_client() const;
  UniqueFd accept() const;

 private:
  UniqueFd socket_;
  std::uint16_t port_ = 0;
};

// None if nothing listens there.
UniqueFd connect_to_loopback(std::uint16_t port);

// Up to and with `end`; or, without one, all that comes.
std::string receive(int socket, std::string_view end = {});

}  // namespace thaw::test
