#include "guest/init/command.h"

#include <sys/ioctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/io.h"
#include "guest/init/spawn.h"

namespace thaw::init {

Command::Command(const exec::Exec& request, Replies replies, Cgroups& cgroups)
    : replies_{replies},
      cgroups_{cgroups},
      cgroup_{cgroups.take()},
      started_{Clock::now()},
      deadline_{started_ + std::chrono::milliseconds{request.timeout_ms}} {
  try {
    start(request);
  } catch (...) {
    cgroups_.retire(cgroup_);
    throw;
  }
}

Command::~Command() {
  if (!exited_) cgroup_.kill();
  cgroups_.retire(cgroup_);
}

void Command::start(const exec::Exec& request) {
  Pipe input, out, err;
  const std::array streams{input.read_end.get(), out.write_end.get(), err.write_end.get()};
  // Opening /dev/stdout checks the pipe's owner.
  for (const int stream : streams) check(::fchown(stream, request.user.uid, request.user.gid), "fchown");
  if (request.has_input) input_ = std::move(input.write_end);
  outputs_[0].pipe = std::move(out.read_end);
  outputs_[1].pipe = std::move(err.read_end);
  for (const auto* pipe : {&input_, &outputs_[0].pipe, &outputs_[1].pipe}) {
    if (*pipe) set_nonblocking(pipe->get());
  }
  pid_ = spawn(request, cgroup_, streams);
  replies_.send(exec::Started{pid_});
}

void Command::watch(Poller& poller) {
  if (input_ && !waiting_input_.empty()) poller.when_writable(input_.get(), [this] { feed(); });
  for (auto& output : outputs_) {
    if (!output.pipe || (credit_ <= 0 && !exited_)) continue;
    poller.when_readable(output.pipe.get(), [this, &output] { forward(output, exec::kMaxData); });
  }
  if (exited_ || timed_out_) return;
  poller.at(deadline_, [this] {
    timed_out_ = true;
    if (!exited_) cgroup_.kill();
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
      replies_.input_consumed(static_cast<std::size_t>(count));
    } else if (errno != EAGAIN) {
      input_.reset();
      replies_.send(exec::InputClosed{});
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
  if (!exited_) replies_.send_data(output.type, {buffer.data(), size});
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
    cgroup_.kill();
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
                      .cpu_us = cgroup_.cpu_us(),
                      .max_memory_bytes = cgroup_.peak_memory(),
                      .begun_tsc = begun_tsc_,
                      .ended_tsc = ended_tsc};
  // A shell may see its child killed, and exit by itself, before the kill reaches it.
  if (timed_out_) {
    exited.reason = Reason::kTimeout;
  } else if (status != 0 && cgroup_.ran_out_of_memory()) {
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
  replies_.send(describe_exit(status, ended_tsc));
  exited_ = true;
  input_.reset();
}

}  // namespace thaw::init
