#pragma once

#include <optional>
#include <string>

#include "sandbox/model/policy.h"

// The little of HTTP that a proxy reads. Each function waits for up to half a minute, and throws RequestError.
namespace thaw::net {

struct Request {
  Target target;
  std::string method, version;
  std::string path;                         // Empty for CONNECT and RESOLVE.
  std::string headers;                      // Those that go on, each with its line's end.
  std::optional<std::uint64_t> body_bytes;  // None if the stream goes on for as long as it likes.
  std::string rest;                         // What has come after the head.
};

Request read_request(int socket);

// Of an upstream proxy to a CONNECT. Returns what has come after it, or throws unless it has agreed.
std::string read_agreement(int socket);

}  // namespace thaw::net
