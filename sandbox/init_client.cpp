#include "sandbox/init_client.h"

#include <sys/random.h>

namespace thaw {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kHome = "/home/user";
constexpr auto kMaxTimeout = 24h * 365 * 50;

// For a boot, and for each step of an operation that is no command. Only a broken guest comes near it.
constexpr auto kPatience = 120s;

std::string without_nul(std::string text, std::string_view what) {
  if (text.find('\0') != std::string::npos) throw BadInput{what, " cannot hold a NUL character"};
  return text;
}

std::string absolute(const std::string& path) {
  return without_nul(path, "a path").starts_with('/') ? path : concat(kHome, '/', path);
}

exec::Exec request_for(const Command& command, exec::User user) {
  if (command.argv.empty()) throw BadInput{"a command needs at least a program's name"};
  if (command.timeout <= 0ms || command.timeout > kMaxTimeout)
    throw BadInput{"--timeout: give a time from 1ms to 50 years"};
  exec::Exec request{.workdir = absolute(command.workdir),
                     .user = user,
                     .timeout_ms = static_cast<std::uint64_t>(command.timeout.count()),
                     .has_input = command.has_input};
  for (const auto& word : command.argv) request.argv.push_back(without_nul(word, "an argument"));

  auto env = command.env;
  env.try_emplace("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
  env.try_emplace("HOME", kHome);
  env.try_emplace("USER", "user");
  env.try_emplace("LANG", "C.UTF-8");
  for (const auto& [name, value] : env) {
    if (name.empty() || name.find('=') != std::string::npos) throw BadInput{"--env: ", quote(name), " is no name"};
    request.env.push_back(without_nul(concat(name, '=', value), "a variable"));
  }
  return request;
}

std::shared_ptr<OperationState> expect_greeting() {
  auto greeting = std::make_shared<OperationState>();
  greeting->request = exec::Type::kHello;
  greeting->deadline = Clock::now() + kPatience;
  return greeting;
}

}  // namespace

InitClient::InitClient(Session::Peer peer, Connection connection)
    : greeting_{connection == Connection::kNew ? expect_greeting() : nullptr},
      session_{std::make_shared<Session>(std::move(peer), greeting_)} {}

void InitClient::await_greeting() {
  auto held = session_->lock();
  greeting_->changed.wait(held, [this] { return greeting_->outcome.has_value(); });
  if (const auto outcome = greeting_->outcome.value_or(Outcome{}); outcome.status != Status::kExited) {
    throw std::runtime_error{concat("the guest did not boot: ", describe_failure(outcome), "; try thaw doctor")};
  }
}

// Frames are handled in order, so no answer is needed.
void InitClient::wake(Clock::time_point requested) {
  exec::Wake request;
  check(::getentropy(request.seed.data(), request.seed.size()), "getting entropy");
  request.unix_ns = std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  session_->send(exec::pack(0, request));
  start_up_ = Clock::now() - requested;
}

Process InitClient::start(const Command& command, exec::User user) {
  const auto request = request_for(command, user);
  auto operation = std::make_unique<Operation>(session_, request, command.timeout, start_up_.exchange({}));
  if (!command.has_input) operation->refuse_input();
  return Process{std::move(operation)};
}

void InitClient::write_file(const std::string& path, std::string_view contents, std::uint32_t mode) {
  Operation operation{session_, exec::WriteFile{.path = absolute(path), .user = kUser, .mode = mode}, kPatience};
  operation.write(contents);
  operation.close_input();
  operation.finish(concat("cannot write ", quote(path), " in the sandbox"));
}

void InitClient::preload(std::vector<std::string> paths) {
  Operation{session_, exec::Preload{std::move(paths)}, kPatience}.finish("preloading files");
}

void InitClient::sync() { Operation{session_, exec::Sync{}, kPatience}.finish("preparing a snapshot"); }

}  // namespace thaw
