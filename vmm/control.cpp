#include "vmm/control.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "vmm/console.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

void require_fds(const rpc::Message& request, std::size_t count) {
  if (request.fds.size() != count)
    throw RequestError{"a request came with ", request.fds.size(), " files, not ", count};
}

void carry_out(Machine& machine, rpc::Message& request, bool& stays_paused) {
  switch (const auto type = request.type<monitor::Type>()) {
    case monitor::Type::kSnapshot: {
      const bool with_changes = request.fds.size() > 2;
      require_fds(request, with_changes ? 3 : 2);
      machine.snapshot(request.fds[0].get(),
                       {.memory = request.fds[1].get(), .changes = with_changes ? request.fds[2].get() : -1});
      break;
    }
    case monitor::Type::kSaveChanges:
      require_fds(request, 2);
      machine.snapshot(request.fds[0].get(), {.changes = request.fds[1].get()});
      break;
    case monitor::Type::kRecordWorkingSet:
      require_fds(request, 1);
      write_working_set(request.fds[0].get(), machine.ram().touched());
      machine.ram().gather();
      break;
    case monitor::Type::kConnect:
    case monitor::Type::kConnectAndGreet: {
      require_fds(request, 1);
      const auto port = decode<monitor::Connect>(request.data.substr(sizeof type)).port;
      const auto held = machine.loop().lock();
      machine.board().vsock().connect(std::move(request.fds[0]), port, type == monitor::Type::kConnectAndGreet);
      break;
    }
    case monitor::Type::kPause:
      machine.pause();
      stays_paused = true;
      break;
    case monitor::Type::kResume: stays_paused = false; break;
    default: throw RequestError{"an unknown request; this thaw-vmm speaks version ", monitor::kVersion};
  }
}

// The owner is told only when we have let go of its files.
void answer(Machine& machine, int socket, rpc::Message request, bool& stays_paused) {
  try {
    if (request.type<monitor::Type>() == monitor::Type::kStop) return machine.end("the owner has stopped it");
    carry_out(machine, request, stays_paused);
    request.fds.clear();
    rpc::send(socket, monitor::Done{});
  } catch (const std::runtime_error& error) {
    report_failure(socket, error);
  }
  if (!stays_paused) machine.resume();
}

Jail::Needs needs_of(Machine& machine) {
  Jail::Needs needs{.memory_bytes = machine.ram().bytes().size(), .threads = machine.thread_count()};
  for (const auto& disk : machine.board().state().disks) {
    if (!is_read_only(disk.shape.kind)) needs.disk_bytes += disk.shape.bytes;
  }
  return needs;
}

}  // namespace

bool report_failure(int socket, const std::exception& error) {
  auto failed = rpc::Failed::of(error);
  if (failed.kind != ErrorKind::kRequest && failed.kind != ErrorKind::kCapacity) failed.kind = ErrorKind::kHost;
  return rpc::send(socket, failed);
}

// Nothing here waits for the guest unless the owner asks, so that the owner's end is always noticed.
void run_controlled(Machine& machine, const Jail& jail, const Owner& owner) {
  const int socket = owner.control;
  const auto seal = [&, needs = needs_of(machine)] {
    Jail::seal(needs);
    if (owner.wants_jail_report) rpc::send(socket, monitor::Jailed{jail.gaps()});
  };
  machine.start(seal, [owner](monitor::Started started) {
    started.timeline.entered = owner.entered_ns;
    const auto message = rpc::pack(started);
    ::send(owner.control, message.data(), message.size(), MSG_NOSIGNAL);  // A failure shows in the loop below.
  });
  ConsoleInput console{owner.console};
  for (bool stays_paused = false;;) {
    std::array waits{pollfd{socket, POLLIN, 0}, pollfd{machine.ended_fd(), POLLIN, 0}, pollfd{console.fd(), POLLIN, 0}};
    ::poll(waits.data(), waits.size(), console.timeout());
    if (const auto ending = waits[1].revents != 0 ? machine.ending() : std::nullopt) {
      rpc::send(socket, *ending);
      return;
    }
    console.pump(machine, waits[2].revents != 0);
    if (waits[0].revents == 0) continue;
    auto request = rpc::receive(socket, rpc::Size::kDatagram);
    if (!request) return;
    answer(machine, socket, std::move(*request), stays_paused);
  }
}

}  // namespace thaw
