#include "vmm/console.h"

#include <poll.h>
#include <unistd.h>

#include <array>

#include "vmm/machine.h"

namespace thaw {
namespace {

constexpr cc_t kControlBracket = 0x1d;
constexpr int kFullPortWaitMs = 10, kSlowReaderWaitMs = 1000;

}  // namespace

ConsoleInput::ConsoleInput() {
  termios mode{};
  if (::tcgetattr(STDIN_FILENO, &mode) < 0) return;
  // In the background, touching our terminal would stop us.
  const auto foreground = ::tcgetpgrp(STDIN_FILENO);
  open_ = foreground < 0 || foreground == ::getpgrp();
  if (!open_) return;
  saved_mode_ = mode;
  mode.c_iflag &= ~static_cast<tcflag_t>(ICRNL | IXON);
  mode.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO | IEXTEN);
  mode.c_cc[VINTR] = kControlBracket;
  mode.c_cc[VQUIT] = mode.c_cc[VSUSP] = _POSIX_VDISABLE;
  mode.c_cc[VMIN] = 1;
  mode.c_cc[VTIME] = 0;
  ::tcsetattr(STDIN_FILENO, TCSANOW, &mode);
}

ConsoleInput::~ConsoleInput() {
  if (saved_mode_) ::tcsetattr(STDIN_FILENO, TCSANOW, &*saved_mode_);
}

int ConsoleInput::fd() const { return open_ && waiting_.empty() ? STDIN_FILENO : -1; }

int ConsoleInput::timeout() const { return waiting_.empty() ? -1 : kFullPortWaitMs; }

void ConsoleInput::pump(Machine& machine, bool readable) {
  if (readable) {
    std::array<char, 256> buffer{};
    const auto count = ::read(STDIN_FILENO, buffer.data(), buffer.size());
    if (count > 0) waiting_.append(buffer.data(), static_cast<std::size_t>(count));
    open_ = count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
  }
  if (waiting_.empty()) return;
  const auto held = machine.loop().lock();
  waiting_.erase(0, machine.board().serial().type(waiting_));
}

void ConsoleOutput::operator()(char byte) {
  pollfd wait{.fd = STDOUT_FILENO, .events = POLLOUT, .revents = 0};
  stalled_ = ::poll(&wait, 1, stalled_ ? 0 : kSlowReaderWaitMs) == 0;
  if (!stalled_) retry_interrupted([&] { return ::write(STDOUT_FILENO, &byte, 1); });
}

}  // namespace thaw
