#include "sandbox/exec/init_client.h"

#include <sys/random.h>

namespace thaw {
namespace {

std::shared_ptr<OperationState> expect_greeting() {
  auto greeting = std::make_shared<OperationState>();
  greeting->request = exec::Type::kHello;
  greeting->deadline = Clock::now() + kReplyTimeout;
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
void InitClient::wake(Clock::time_point requested, std::uint64_t new_disk_bytes) {
  exec::Wake request{.disk_bytes = new_disk_bytes};
  check(::getentropy(request.seed.data(), request.seed.size()), "getting entropy");
  session_->send_first([request]() mutable {
    request.unix_ns = std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
    return exec::pack(0, request);
  });
  start_up_ = Clock::now() - requested;
}

std::unique_ptr<Execution> InitClient::execute(Command command, ExecContext context) {
  command.env.insert(image_env_.begin(), image_env_.end());
  return std::make_unique<Execution>(session_, with_defaults(std::move(command)), std::move(context),
                                     start_up_.exchange({}));
}

void InitClient::while_frozen(const std::function<void()>& take_snapshot) {
  const auto sending = session_->lock_sending();
  const auto go_on = [this] { session_->send(exec::pack(0, exec::Unfreeze{})); };
  Operation{session_, exec::Freeze{}}.finish("cannot take a snapshot");
  try {
    take_snapshot();
  } catch (...) {
    go_on();
    throw;
  }
  go_on();
}

void InitClient::preload(std::vector<std::string> paths) {
  Operation{session_, exec::Preload{std::move(paths)}}.finish("preloading files");
}

bool InitClient::warm_up(Workload workload, std::chrono::milliseconds timeout) {
  auto request = request_for({.argv = warm_interpreter(workload), .env = image_env_, .timeout = timeout}, std::nullopt);
  request.has_channel = true;
  request.context = workload == Workload::kPythonData ? kWarmData : kWarmPython;
  const auto outcome = Operation{session_, request}.wait();
  if (outcome.shell_code() != 0 || outcome.context_lost) return false;
  Operation{session_, exec::PrepareSpare{request.context}}.finish("warming up Python");
  return true;
}

void InitClient::sync() { Operation{session_, exec::Sync{}}.finish("preparing a snapshot"); }

}  // namespace thaw
