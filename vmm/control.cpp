#include "vmm/control.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "base/socket.h"
#include "vmm/protocol.h"

namespace thaw {
namespace {

constexpr std::size_t kMaxMessage = 2048;

void require_fds(const Datagram& request, std::size_t count) {
  if (request.fds.size() != count) throw BadInput{"a request came with ", request.fds.size(), " files, not ", count};
}

void carry_out(Machine& machine, Datagram& request) {
  switch (monitor::type_of(request.data)) {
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
    case monitor::Type::kConnect: {
      require_fds(request, 1);
      const auto port = monitor::unpack<monitor::Connect>(request.data).port;
      const auto held = machine.loop().lock();
      machine.board().vsock().connect(std::move(request.fds[0]), port, false);
      break;
    }
    default: throw BadInput{"an unknown request; this thaw-vmm speaks version ", monitor::kVersion};
  }
}

void answer(Machine& machine, int socket, Datagram& request) {
  try {
    carry_out(machine, request);
    send_datagram(socket, monitor::pack(monitor::Done{}));
  } catch (const std::runtime_error& error) {
    report_failure(socket, error);
  }
  machine.resume();
}

}  // namespace

bool report_failure(int socket, const std::exception& error) {
  const monitor::Failed failed{.bad_input = dynamic_cast<const BadInput*>(&error) != nullptr,
                               .message = std::string{error.what()}.substr(0, kMaxMessage)};
  return send_datagram(socket, monitor::pack(failed));
}

// Nothing here waits for the guest unless the owner asks, so that the owner's end is always noticed.
void run_controlled(Machine& machine, int socket, std::int64_t entered_ns) {
  machine.start([socket, entered_ns](monitor::Started started) {
    started.timeline.entered = entered_ns;
    const auto message = monitor::pack(started);
    ::send(socket, message.data(), message.size(), MSG_NOSIGNAL);  // A failure shows in the loop below.
  });
  while (true) {
    std::array waits{pollfd{socket, POLLIN, 0}, pollfd{machine.ended_fd(), POLLIN, 0}};
    ::poll(waits.data(), waits.size(), -1);
    if (const auto ending = waits[1].revents != 0 ? machine.ending() : std::nullopt) {
      send_datagram(socket, monitor::pack(monitor::Stopped{.reason = ending->reason, .console = ending->console}));
      return;
    }
    if (waits[0].revents == 0) continue;
    auto request = receive_datagram(socket);
    if (!request) return;
    answer(machine, socket, *request);
  }
}

}  // namespace thaw
