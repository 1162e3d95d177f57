#include "vmm/console.h"

#include <unistd.h>

#include <array>

#include "vmm/machine.h"

namespace thaw {
namespace {

constexpr int kFullPortWaitMs = 10;

}  // namespace

int ConsoleInput::timeout() const { return waiting_.empty() ? -1 : kFullPortWaitMs; }

void ConsoleInput::pump(Machine& machine, bool readable) {
  if (readable) {
    std::array<char, 256> buffer{};
    const auto count = retry_interrupted([&] { return ::read(socket_, buffer.data(), buffer.size()); });
    if (count > 0) waiting_.append(buffer.data(), static_cast<std::size_t>(count));
    if (count <= 0) socket_ = -1;
  }
  if (waiting_.empty()) return;
  const auto held = machine.loop().lock();
  waiting_.erase(0, machine.board().serial().type(waiting_));
}

void write_to_console(int socket, char byte) {
  retry_interrupted([&] { return ::write(socket, &byte, 1); });
}

}  // namespace thaw
