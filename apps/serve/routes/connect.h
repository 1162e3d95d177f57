#pragma once

#include <optional>
#include <string>

#include "apps/serve/routes/call.h"

// The Connect protocol, with JSON: a stream's messages each have a flag byte and a length before them.
namespace thaw::serve::connect {

Fields read_unary(const Call& call, std::size_t limit = kMaxJsonBody);

class Reader {
 public:
  explicit Reader(Exchange& exchange);

  std::optional<Fields> next();
  Fields only();

 private:
  Exchange& exchange_;
  std::string input_;
};

// The first begins the response.
void send(Exchange& exchange, const Json& message);
void finish(Exchange& exchange, const Json& last_message = {});
void fail(Exchange& exchange, const HttpError& error);
Json error_body(const HttpError& error);

// What the client's headers ask of a stream.
std::optional<std::chrono::milliseconds> timeout_of(const Head& head);
std::chrono::seconds keepalive_of(const Head& head);
HttpError deadline_exceeded();

}  // namespace thaw::serve::connect
