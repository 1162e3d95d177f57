#include "sandbox/network/proxy/request.h"

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>

#include "base/error.h"
#include "base/io.h"
#include "base/timeline.h"
#include "base/units.h"

namespace thaw::net {
namespace {

namespace http = boost::beast::http;

constexpr std::chrono::seconds kReadTimeout{30};
constexpr std::uint32_t kMaxHead = 64 * kKiB;

std::string text_of(boost::beast::string_view text) { return {text.data(), text.size()}; }

// Returns what follows the head.
template <bool IsRequest>
std::string read_head(int socket, http::parser<IsRequest, http::empty_body>& parser) {
  parser.header_limit(kMaxHead);
  parser.body_limit(UINT64_MAX);
  std::string received;
  std::array<char, 16 * kKiB> buffer{};
  for (const auto deadline = Clock::now() + kReadTimeout; !parser.is_header_done();) {
    if (Clock::now() >= deadline || !becomes_readable(socket, deadline))
      throw RequestError{"no whole message came in time"};
    const auto count = ::recv(socket, buffer.data(), buffer.size(), 0);
    if (count <= 0) throw RequestError{"the connection was closed"};
    received.append(buffer.data(), static_cast<std::size_t>(count));
    boost::beast::error_code error;
    received.erase(0, parser.put(boost::asio::buffer(received), error));
    if (error && error != http::error::need_more) throw RequestError{"that is not HTTP: ", error.message()};
  }
  return received;
}

// The connection is checked for one host, so it must not be kept for a request to another.
std::string headers_to_send(const http::request<http::empty_body>& head, const std::string& authority) {
  auto headers =
      concat("Host: ", authority, "\r\nConnection: ", head.count("upgrade") == 0 ? "close" : "Upgrade", "\r\n");
  for (const auto& field : head) {
    const auto name = lower_case(text_of(field.name_string()));
    if (name == "host" || name == "connection" || name == "keep-alive" || name.starts_with("proxy-")) continue;
    headers += concat(text_of(field.name_string()), ": ", text_of(field.value()), "\r\n");
  }
  return headers;
}

}  // namespace

Request read_request(int socket) {
  http::request_parser<http::empty_body> parser;
  Request request{.rest = read_head(socket, parser)};
  const auto& head = parser.get();
  request.method = text_of(head.method_string());
  const bool is_look_up = request.method == exec::kResolveMethod;
  const bool is_tunnel = head.method() == http::verb::connect || is_look_up;
  request.version = head.version() == 10 ? "HTTP/1.0" : "HTTP/1.1";
  auto authority = text_of(head.target());
  if (!is_tunnel) {
    constexpr std::string_view kScheme = "http://";
    if (!lower_case(authority).starts_with(kScheme)) throw RequestError{"a proxy takes an http:// URL, or CONNECT"};
    const auto end = std::min(authority.find_first_of("/?#", kScheme.size()), authority.size());
    request.path = concat(authority[end] == '/' ? "" : "/", authority.substr(end));
    authority = authority.substr(kScheme.size(), end - kScheme.size());
    request.headers = headers_to_send(head, authority);
    if (head.count("transfer-encoding") + head.count("upgrade") == 0)
      request.body_bytes = parser.content_length().value_or(0);
  }
  const auto target = Target::split(authority, is_tunnel ? 443 : 80);
  if (!target || !target->has_valid_host()) throw RequestError{"the request names no host"};
  request.target = *target;
  if (is_look_up) request.target.port = 0;
  return request;
}

std::string read_agreement(int socket) {
  http::response_parser<http::empty_body> parser;
  parser.skip(true);
  auto rest = read_head(socket, parser);
  if (const auto status = parser.get().result_int(); status / 100 != 2)
    throw RequestError{"it answered with status ", status};
  return rest;
}

}  // namespace thaw::net
