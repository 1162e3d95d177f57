#include "apps/serve/routes/connect.h"

#include <algorithm>

#include "base/units.h"

namespace thaw::serve::connect {
namespace {

constexpr std::string_view kStreamType = "application/connect+json";
constexpr std::size_t kPrefixSize = 5;
constexpr char kMessage = 0, kEnd = 2;

void require_json(const http::Head& head, std::string_view type) {
  if (head.media_type() != type) throw http::Error{415, "thaw speaks only JSON here; send the Content-Type ", type};
  for (const char* name : {"Content-Encoding", "Connect-Content-Encoding"}) {
    if (const auto coding = head.header(name); !coding.empty() && coding != "identity") {
      throw http::Error{501, "thaw does not support compressed messages"};
    }
  }
}

std::string envelope(char flags, const Json& message) {
  const auto text = dump(message);
  std::string prefix(1, flags);
  for (int shift = 24; shift >= 0; shift -= 8) prefix += static_cast<char>(text.size() >> shift);
  return prefix + text;
}

std::string_view code_for(int status) {
  switch (status) {
    case 400:
    case 415: return "invalid_argument";
    case 401: return "unauthenticated";
    case 403: return "permission_denied";
    case 404: return "not_found";
    case 409: return "already_exists";
    case 412:
    case 507: return "failed_precondition";
    case 413:
    case 429: return "resource_exhausted";
    case 501: return "unimplemented";
    case 502:
    case 503: return "unavailable";
    case 408:
    case 504: return "deadline_exceeded";
    default: return "internal";
  }
}

void end_with(http::Exchange& exchange, const std::string& envelopes) {
  exchange.status() == 0 ? exchange.reply(200, kStreamType, envelopes) : exchange.end(envelopes);
}

}  // namespace

Fields read_unary(const Call& call, std::size_t limit) {
  require_json(call.head(), "application/json");
  return call.fields(limit);
}

Reader::Reader(http::Exchange& exchange) : exchange_{exchange} { require_json(exchange.head(), kStreamType); }

std::optional<Fields> Reader::next() {
  const auto fill = [this](std::size_t size) {
    while (input_.size() < size) {
      const auto piece = exchange_.read_some();
      if (piece.empty() && !input_.empty()) throw http::Error{400, "a message was cut short"};
      if (piece.empty()) return false;
      input_ += piece;
    }
    return true;
  };
  if (!fill(kPrefixSize)) return std::nullopt;
  if (input_.front() != kMessage) throw http::Error{400, "a message has flags that thaw does not know"};
  std::size_t size = 0;
  for (const char byte : input_.substr(1, kPrefixSize - 1)) size = size << 8 | static_cast<unsigned char>(byte);
  if (size > kMaxPayloadBody) throw http::Error{413, "a message is larger than ", format_size(kMaxPayloadBody)};
  exchange_.hold(size);
  fill(kPrefixSize + size);
  auto message = Fields::parse(std::string_view{input_}.substr(kPrefixSize, size));
  input_ = input_.substr(kPrefixSize + size);
  input_.shrink_to_fit();
  return message;
}

Fields Reader::only() {
  auto message = next();
  if (!message || next()) throw http::Error{400, "this call takes one message"};
  return std::move(*message);
}

void send(http::Exchange& exchange, const Json& message) {
  if (exchange.status() == 0) return exchange.begin(kStreamType, envelope(kMessage, message));
  exchange.write(envelope(kMessage, message));
}

void finish(http::Exchange& exchange, const Json& last_message) {
  end_with(exchange, (last_message.is_null() ? "" : envelope(kMessage, last_message)) + envelope(kEnd, Json::object()));
}

void fail(http::Exchange& exchange, const http::Error& error) {
  end_with(exchange, envelope(kEnd, {{"error", error_body(error)}}));
}

Json error_body(const http::Error& error) { return {{"code", code_for(error.status())}, {"message", error.what()}}; }

std::optional<std::chrono::milliseconds> timeout_of(const http::Head& head) {
  const auto text = head.header("Connect-Timeout-Ms");
  if (text.empty() || text == "0") return std::nullopt;
  const auto count = parse_number(text);
  if (!count || text.size() > 10) throw http::Error{400, "Connect-Timeout-Ms: give up to ten digits"};
  return std::chrono::milliseconds{*count};
}

std::chrono::seconds keepalive_of(const http::Head& head) {
  const auto count = parse_number(head.header("Keepalive-Ping-Interval")).value_or(90);
  return std::chrono::seconds{std::clamp<std::uint64_t>(count, 1, 3600)};
}

http::Error deadline_exceeded() { return {504, "the timeout has passed"}; }

}  // namespace thaw::serve::connect
