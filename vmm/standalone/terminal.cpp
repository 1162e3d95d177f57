#include "vmm/standalone/terminal.h"

#include <array>
#include <system_error>
#include <thread>

#include "base/io.h"

namespace thaw {
namespace {

constexpr cc_t kControlBracket = 0x1d;
constexpr std::chrono::seconds kSlowReaderWait{1};

void copy_until_closed(int from, int to) {
  std::array<char, 4096> buffer{};
  try {
    while (const auto count = read_some(from, buffer)) write_all(to, {buffer.data(), count});
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the guest goes on without that stream.
  }
}

}  // namespace

// Either thread may block for good, so each owns what it uses and is never joined.
Terminal::Terminal(UniqueFd console, bool takes_input) {
  if (takes_input && take_over_input()) {
    std::thread{[socket = duplicate(console.get())] { copy_until_closed(STDIN_FILENO, socket.get()); }}.detach();
  }
  std::packaged_task output{[socket = std::move(console)] { copy_until_closed(socket.get(), STDOUT_FILENO); }};
  output_ended_ = output.get_future();
  std::thread{std::move(output)}.detach();
}

Terminal::~Terminal() {
  output_ended_.wait_for(kSlowReaderWait);
  if (saved_mode_) ::tcsetattr(STDIN_FILENO, TCSANOW, &*saved_mode_);
}

bool Terminal::take_over_input() {
  termios mode{};
  if (::tcgetattr(STDIN_FILENO, &mode) < 0) return true;
  // In the background, touching our terminal would stop us.
  if (const auto foreground = ::tcgetpgrp(STDIN_FILENO); foreground >= 0 && foreground != ::getpgrp()) return false;
  saved_mode_ = mode;
  mode.c_iflag &= ~static_cast<tcflag_t>(ICRNL | IXON);
  mode.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO | IEXTEN);
  mode.c_cc[VINTR] = kControlBracket;
  mode.c_cc[VQUIT] = mode.c_cc[VSUSP] = _POSIX_VDISABLE;
  mode.c_cc[VMIN] = 1;
  mode.c_cc[VTIME] = 0;
  ::tcsetattr(STDIN_FILENO, TCSANOW, &mode);
  return true;
}

}  // namespace thaw
