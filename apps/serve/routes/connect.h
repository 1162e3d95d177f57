#pragma once

#include <optional>
#include <string>

#include "apps/serve/routes/call.h"

// The Connect protocol, with JSON: a stream's messages each have a flag byte and a length before them.
namespace thaw::serve::connect {

Fields read_unary(const Call& call, std::size_t limit = kMaxJsonBody);

class Reader {
 public:
  explicit Reader(http::Exchange& exchange);

  std::optional<Fields> next();
  Fields only();

 private:
  http::Exchange& exchange_;
  std::string input_;
};

// The first begins the response.
void send(http::Exchange& exchange, const Json& message);
void finish(http::Exchange& exchange, const Json& last_message = {});
void fail(http::Exchange& exchange, const http::Error& error);
Json error_body(const http::Error& error);

// What the client's headers ask of a stream.
std::optional<std::chrono::milliseconds> timeout_of(const http::Head& head);
std::chrono::seconds keepalive_of(const http::Head& head);
http::Error deadline_exceeded();

}  // namespace thaw::serve::connect
