#include "guest/init/command.h"

#include <sys/ioctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/io.h"
#include "guest/init/spawn.h"

namespace thaw::init {

namespace {

// No earlier than the kernel's next tick, so that it needs no timer of its own.
constexpr std::chrono::milliseconds kAnnounceWithin{10};

}  // namespace

Command::Command(const exec::Exec& request, Replies replies, Berths& berths)
    : replies_{replies},
      berths_{berths},
      berth_{berths.take(request.user)},
      started_{Clock::now()},
      deadline_{started_ + std::chrono::milliseconds{request.timeout_ms}} {
  if (!request.has_input) input_.reset();
  const auto input = std::move(berth_.input.read_end), out = std::move(berth_.out.write_end),
             err = std::move(berth_.err.write_end);
  try {
    pid_ = spawn(request, berth_.cgroup, {input.get(), out.get(), err.get()});
  } catch (...) {
    berths_.retire(berth_);
    throw;
  }
}

Command::~Command() {
  if (!exited_) berth_.cgroup.kill();
  berths_.retire(berth_);
}

Replies& Command::replies() {
  if (!std::exchange(announced_, true)) replies_.send(exec::Started{pid_});
  return replies_;
}

void Command::watch(Poller& poller) {
  if (input_ && !waiting_input_.empty()) poller.when_writable(input_.get(), [this] { feed(); });
  for (auto& output : outputs_) {
    if (!output.pipe || (credit_ <= 0 && !exited_)) continue;
    poller.when_readable(output.pipe.get(), [this, &output] { forward(output, exec::kMaxData); });
  }
  if (!announced_) poller.at(started_ + kAnnounceWithin, [this] { replies(); });
  if (exited_ || timed_out_) return;
  poller.at(deadline_, [this] {
    timed_out_ = true;
    if (!exited_) berth_.cgroup.kill();
  });
}

void Command::on_input(std::string_view data) {
  if (!input_) return;
  if (waiting_input_.size() + data.size() > exec::kInputWindow) throw BadInput{"input beyond its credit"};
  waiting_input_.push(data);
  feed();
}

void Command::on_input_end() {
  input_ended_ = true;
  feed();
}

void Command::feed() {
  if (input_ && !waiting_input_.empty()) {
    const auto count = ::write(input_.get(), waiting_input_.view().data(), waiting_input_.size());
    if (count > 0) {
      waiting_input_.pop(static_cast<std::size_t>(count));
      replies().input_consumed(static_cast<std::size_t>(count));
    } else if (errno != EAGAIN) {
      input_.reset();
      replies().send(exec::InputClosed{});
    }
  }
  if (input_ended_ && waiting_input_.empty()) input_.reset();
}

std::size_t Command::forward(Output& output, std::size_t limit) {
  if (!output.pipe) return 0;
  std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by the read.
  const auto count = ::read(output.pipe.get(), buffer.data(), std::min(limit, buffer.size()));
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) output.pipe.reset();
    return 0;
  }
  const auto size = static_cast<std::size_t>(count);
  if (!exited_) replies().send_data(output.type, {buffer.data(), size});
  credit_ -= static_cast<std::int64_t>(exec::output_cost(size));
  return size;
}

// Only what the pipe holds now: a child in the background may go on filling it.
void Command::drain(Output& output) {
  int held = 0;
  if (!output.pipe || ::ioctl(output.pipe.get(), FIONREAD, &held) < 0) return;
  for (auto left = std::min(static_cast<std::size_t>(held), exec::kMaxDrain); left > 0;) {
    const auto size = forward(output, left);
    if (size == 0) return;
    left -= size;
  }
}

void Command::on_signal(int number) {
  if (exited_) return;
  if (number == SIGKILL) {
    berth_.cgroup.kill();
  } else if (::kill(-pid_, number) < 0) {
    ::kill(pid_, number);  // It has not made its group yet.
  }
}

exec::Exited Command::describe_exit(int status, std::uint64_t ended_tsc) const {
  using Reason = exec::Exited::Reason;
  const auto wall = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - started_);
  exec::Exited exited{.reason = WIFEXITED(status) ? Reason::kExit : Reason::kSignal,
                      .number = static_cast<std::uint8_t>(WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status)),
                      .wall_us = static_cast<std::uint64_t>(wall.count()),
                      .cpu_us = berth_.cgroup.cpu_us(),
                      .max_memory_bytes = berth_.cgroup.peak_memory(),
                      .begun_tsc = begun_tsc_,
                      .ended_tsc = ended_tsc};
  // A shell may see its child killed, and exit by itself, before the kill reaches it.
  if (timed_out_) {
    exited.reason = Reason::kTimeout;
  } else if (status != 0 && berth_.cgroup.ran_out_of_memory()) {
    exited.reason = Reason::kOutOfMemory;
  } else {
    return exited;
  }
  exited.number = SIGKILL;
  return exited;
}

void Command::on_child_exit(pid_t pid, int status) {
  if (pid != pid_ || exited_) return;
  const std::uint64_t ended_tsc = __builtin_ia32_rdtsc();
  for (auto& output : outputs_) drain(output);
  replies().send(describe_exit(status, ended_tsc));
  exited_ = true;
  input_.reset();
}

}  // namespace thaw::init
