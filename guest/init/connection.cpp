#include "guest/init/connection.h"

#include <sys/socket.h>

#include <cstdio>

#include "guest/init/command.h"
#include "guest/init/file_writer.h"
#include "guest/init/system.h"

namespace thaw::init {

Connection::Connection(UniqueFd socket, Berths& berths) : socket_{std::move(socket)}, berths_{berths} {
  outgoing_.push(exec::pack(0, exec::Hello{}));
}

void Connection::watch(Poller& poller) {
  flush();
  if (closed()) return;
  std::erase_if(operations_, [](const auto& entry) { return entry.second->finished(); });
  poller.when_readable(socket_.get(), [this] { receive(); });
  if (!outgoing_.empty()) poller.when_writable(socket_.get(), [] {});
  for (const auto& [id, operation] : operations_) operation->watch(poller);
}

void Connection::on_child_exit(pid_t pid, int status) {
  for (const auto& [id, operation] : operations_) operation->on_child_exit(pid, status);
}

void Connection::flush() {
  if (closed() || outgoing_.empty()) return;
  const auto count = ::send(socket_.get(), outgoing_.view().data(), outgoing_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count >= 0) {
    outgoing_.pop(static_cast<std::size_t>(count));
  } else if (errno != EAGAIN && errno != ENOMEM) {
    socket_.reset();
  }
}

void Connection::receive() {
  std::array<char, exec::kMaxData> buffer;  // NOLINT(*-member-init): filled by the call.
  const auto count = ::recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) socket_.reset();
    return;
  }
  was_used_ = true;
  incoming_.push({buffer.data(), static_cast<std::size_t>(count)});
  try {
    while (const auto frame = exec::take_frame(incoming_, exec::kMaxRequest)) dispatch(*frame);
  } catch (const BadInput& error) {
    std::fprintf(stderr, "thaw-init: the host broke the protocol: %s\n", error.what());
    socket_.reset();
  }
}

void Connection::dispatch(const exec::Frame& frame) {
  if (frame.type == exec::Type::kWake) {
    wake(decode<exec::Wake>(frame.payload));
    return;
  }
  if (frame.type < exec::Type::kInput) {
    begin(frame);
    return;
  }
  // The host may not have heard yet that the operation is over.
  const auto found = operations_.find(frame.operation);
  if (found == operations_.end()) return;
  auto& operation = *found->second;
  switch (frame.type) {
    case exec::Type::kInput: operation.on_input(frame.payload); break;
    case exec::Type::kInputEnd: operation.on_input_end(); break;
    case exec::Type::kOutputCredit: operation.on_output_credit(decode<exec::OutputCredit>(frame.payload).amount); break;
    case exec::Type::kSignal: operation.on_signal(decode<exec::Signal>(frame.payload).number); break;
    default: throw BadInput{"an unknown frame"};
  }
}

void Connection::begin(const exec::Frame& frame) {
  if (operations_.contains(frame.operation)) throw BadInput{"an operation's number is in use"};
  Replies replies{outgoing_, frame.operation};
  const auto add = [&](auto operation) { operations_.emplace(frame.operation, std::move(operation)); };
  try {
    switch (frame.type) {
      case exec::Type::kExec:
        add(std::make_unique<Command>(decode<exec::Exec>(frame.payload), replies, berths_));
        break;
      case exec::Type::kWriteFile:
        add(std::make_unique<FileWriter>(decode<exec::WriteFile>(frame.payload), replies));
        break;
      case exec::Type::kPreload:
        preload(decode<exec::Preload>(frame.payload));
        replies.send(exec::Done{});
        break;
      case exec::Type::kSync:
        berths_.prepare();
        replies.send(exec::Done{});
        break;
      default: replies.send(exec::Done{ENOSYS});
    }
  } catch (const std::system_error& error) {
    replies.send(exec::Done{error.code().value()});
  }
}

}  // namespace thaw::init
