#include "apps/serve/service.h"

#include <algorithm>

#include "apps/serve/description.h"
#include "apps/serve/log.h"
#include "apps/serve/routes/connect.h"

namespace thaw::serve {

// A request for a guest.
struct Service::Address {
  std::string id;
  std::uint16_t port = 0;
};

struct Service::RoutedCall {
  // Returns whether one of them is the request's.
  bool choose(std::initializer_list<Routes> tables);

  Call call;
  Route route{.pattern = "unknown"};
};

namespace {

constexpr std::uint16_t kEnvdPort = 49983, kInterpreterPort = 49999;

std::optional<std::string> match(std::string_view pattern, std::string_view path) {
  const auto gap = pattern.find("{}");
  if (gap == std::string_view::npos) return pattern == path ? std::optional<std::string>{""} : std::nullopt;
  const auto before = pattern.substr(0, gap), after = pattern.substr(gap + 2);
  if (path.size() <= before.size() + after.size() || !path.starts_with(before) || !path.ends_with(after))
    return std::nullopt;
  const auto subject = path.substr(before.size(), path.size() - before.size() - after.size());
  return subject.find('/') == std::string_view::npos ? std::optional{percent_decoded(subject)} : std::nullopt;
}

std::string_view without_port(std::string_view host) { return host.substr(0, host.rfind(':')); }

std::uint16_t read_port(std::string_view text) {
  const auto port = parse_number(text).value_or(0);
  if (port == 0 || port > UINT16_MAX) throw http::Error{400, quote(text), " is not a port"};
  return static_cast<std::uint16_t>(port);
}

http::Error unsupported(const http::Head& head) {
  return {501, "thaw does not support ", head.method, ' ', printable(head.path())};
}

Json error_json(const http::Error& error) { return {{"code", error.status()}, {"message", error.what()}}; }

int status_for(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const http::Error*>(&error)) return refusal->status();
  const auto* failed_call = dynamic_cast<const std::system_error*>(&error);
  const int number = failed_call != nullptr ? failed_call->code().value() : 0;
  switch (kind_of(error)) {
    case ErrorKind::kRequest:
      return number == EEXIST ? 409 : number == EACCES || number == EPERM || number == EROFS ? 403 : 400;
    case ErrorKind::kNotFound: return 404;
    case ErrorKind::kGuest: return 502;
    case ErrorKind::kCapacity: return is_out_of_space(number) ? 507 : 503;
    case ErrorKind::kHost: break;
  }
  return 500;
}

// Whatever a sandbox's end has caused is told as that.
http::Error failure_for(const Call& call, const std::exception& error) {
  if (call.instance && call.instance->was_stopped()) return sandbox_gone();
  return {status_for(error),
          hide_secrets(with_field_names(error.what()), call.services.launcher.base().command.secrets)};
}

void tell(const Call& call, Route::Style style, const http::Error& error) {
  using enum Route::Style;
  auto& exchange = call.exchange;
  if (style == kStream) return connect::fail(exchange, error);
  if (exchange.status() != 0)
    return style == kLines ? exchange.end(dump({{"error", error_json(error)}}) + '\n') : exchange.cut();
  call.reply(error.status(), style == kUnary ? connect::error_body(error) : error_json(error),
             error.status() == 429 ? http::Pairs{{"Retry-After", "1"}} : http::Pairs{});
}

// A message may quote a path or a command. Those stand between quotes.
std::string for_the_log(std::string_view message) {
  const auto first = message.find('\''), last = message.rfind('\'');
  return first == last ? std::string{message} : concat(message.substr(0, first), "...", message.substr(last + 1));
}

}  // namespace

bool Service::RoutedCall::choose(std::initializer_list<Routes> tables) {
  for (const auto& table : tables) {
    for (const auto& candidate : table) {
      auto subject =
          candidate.method == call.head().method ? match(candidate.pattern, call.head().path()) : std::nullopt;
      if (!subject) continue;
      route = candidate;
      call.subject = std::move(*subject);
      return true;
    }
  }
  return false;
}

// The name in `Host` comes first, so that a guest's page cannot send a browser on to another sandbox.
std::optional<Service::Address> Service::address_of(const http::Head& head) const {
  const auto host = lower_case(without_port(head.header("Host")));
  const auto dash = host.find('-'), dot = host.find('.');
  if (dot != std::string::npos && dash < dot && parse_number(host.substr(0, dash)) &&
      http::same_but_for_case(host.substr(dot + 1), without_port(services_.domain))) {
    return Address{host.substr(dash + 1, dot - dash - 1), read_port(host.substr(0, dash))};
  }
  const auto id = head.header("E2b-Sandbox-Id"), port = head.header("E2b-Sandbox-Port");
  if (id.empty()) return std::nullopt;
  return Address{std::string{id}, port.empty() ? kEnvdPort : read_port(port)};
}

void Service::serve_api(RoutedCall& routed) {
  auto& call = routed.call;
  const auto& head = call.head();
  if (head.path() == "/health" && (head.method == "GET" || head.method == "HEAD")) {
    routed.route = {"GET", "/health"};
    return call.reply(200, {{"status", "ok"}});
  }
  if (head.path() == "/files") {
    const auto signer = signer_of(head, services_.registry.all());
    if (!signer) throw http::Error{401, "the signature is missing, or is no running sandbox's"};
    return serve_guest(routed, {signer->id(), kEnvdPort});
  }
  const bool is_known = routed.choose({sandbox_routes(), listing_routes(), run_routes()});
  if (!is_secret(head.header("X-API-KEY"), key_) && !is_secret(head.header("Authorization"), "Bearer " + key_)) {
    throw http::Error{401, "the API key is missing or wrong; send the server's THAW_API_KEY as X-API-KEY"};
  }
  if (head.path() == "/metrics" && head.method == "GET") {
    routed.route = {"GET", "/metrics"};
    return call.exchange.reply(200, "text/plain; version=0.0.4", metrics());
  }
  if (!is_known) throw unsupported(head);
  if (routed.route.pattern != kAnswerPattern && !rate_.allows()) {
    throw http::Error{429, "this server takes up to ", rate_.each_second(), " requests a second"};
  }
  routed.route.handle(call);
}

void Service::serve_guest(RoutedCall& routed, const Address& address) {
  auto& call = routed.call;
  const auto& head = call.head();
  call.sandbox = services_.registry.find(address.id);
  if (address.port != kEnvdPort && address.port != kInterpreterPort) return serve_port(routed, address.port);

  const bool manages_contexts = routed.choose({context_routes()});
  const bool is_known =
      manages_contexts || routed.choose({process_routes(), filesystem_routes(), transfer_routes(), cell_routes()});
  if (!call.sandbox) throw sandbox_gone();
  const bool has_token = call.sandbox->with_description([&](const Description& own) {
    // The clients send only the traffic token with their calls about contexts.
    return is_secret(head.header("X-Access-Token"), own.access_token) ||
           (manages_contexts && is_secret(head.header("E2B-Traffic-Access-Token"), own.traffic_token));
  });
  if (!has_token && !signer_of(head, {call.sandbox}))
    throw http::Error{401, "the access token is missing, or is not this sandbox's"};
  if (!is_known) throw unsupported(head);
  call.enter(call.sandbox->instance());
  routed.route.handle(call);
}

void Service::serve_port(RoutedCall& routed, std::uint16_t port) {
  auto& call = routed.call;
  routed.route = {.pattern = "port"};
  if (!call.sandbox) throw sandbox_gone();
  const auto sandbox = call.sandbox->describe();
  if (!sandbox.has_public_ports && !is_secret(call.head().header("E2B-Traffic-Access-Token"), sandbox.traffic_token)) {
    throw http::Error{403, "this sandbox's ports need its E2B-Traffic-Access-Token"};
  }
  call.enter(call.sandbox->instance());
  relay_to_port(call, port, [&](std::string_view value) {
    if (value.starts_with("Bearer ")) value.remove_prefix(value.find(' ') + 1);
    return is_secret(value, key_) || is_secret(value, sandbox.access_token);
  });
}

void Service::respond(http::Exchange& exchange) {
  const auto began = Clock::now();
  RoutedCall routed{.call = {.exchange = exchange, .services = services_}};
  std::optional<http::Error> failure;
  try {
    try {
      const auto address = address_of(exchange.head());
      address ? serve_guest(routed, *address) : serve_api(routed);
    } catch (const std::exception& error) {
      tell(routed.call, routed.route.style, failure.emplace(failure_for(routed.call, error)));
    }
    const auto time = Clock::now() - began;
    const auto route = concat(routed.route.method, routed.route.method.empty() ? "" : " ", routed.route.pattern);
    const int status = failure ? failure->status() : exchange.status();
    metrics_.add(route, status, time);
    Json details{{"route", route}, {"status", status}, {"ms", std::round(to_ms(time) * 10) / 10}};
    if (routed.call.sandbox) details["sandbox"] = short_id(routed.call.sandbox->id());
    if (failure && status >= 500) {
      const Variables id{{"id", routed.call.sandbox ? routed.call.sandbox->id() : ""}};
      details["error"] = hide_secrets(for_the_log(failure->what()), id);
    }
    log_event("request", details);
  } catch (const std::exception&) {  // Memory has run out.
    exchange.cut();
  }
}

std::string Service::refuse(const http::Error& error) {
  metrics_.add("unread", error.status(), {});
  return dump(error_json(error));
}

bool Service::is_awaited(const http::Head& head) const { return match(kAnswerPattern, head.path()).has_value(); }

std::string Service::metrics() const {
  const auto paused = std::ranges::count(services_.registry.all(), SandboxEntry::State::kPaused, &SandboxEntry::state);
  return concat(metric_heading("thaw_sandboxes", "gauge", "Sandboxes that run, are paused, or wait ready in the pool."),
                "thaw_sandboxes{state=\"running\"} ", services_.launcher.running(), '\n',
                "thaw_sandboxes{state=\"paused\"} ", paused, '\n', "thaw_sandboxes{state=\"ready\"} ",
                services_.launcher.ready(), '\n', metrics_.text());
}

}  // namespace thaw::serve
