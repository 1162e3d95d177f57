#pragma once

#include "base/text.h"
#include "tests/support/files.h"
#include "tests/support/loopback.h"
#include "tests/support/program.h"

namespace thaw::test {

// Busybox's, on loopback.
class WebServer {
 public:
  WebServer() {
    if (!eventually([this] { return static_cast<bool>(connect_to_loopback(port_)); }))
      throw std::logic_error{"the web server did not start"};
  }

  std::string address() const { return concat("127.0.0.1:", port_); }
  std::string url(std::string_view path) const { return concat("http://", address(), '/', path); }

  TempFolder files;

 private:
  std::uint16_t port_ = SilentServer{}.port();
  Program server_{{built("tests/tools/busybox"), "httpd", "-f", "-p", address(), "-h", files.path()}};
};

}  // namespace thaw::test
