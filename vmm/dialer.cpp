#include "vmm/dialer.h"

#include "base/codec.h"
#include "base/socket.h"

namespace thaw {

UniqueFd dial(int dialer, std::uint32_t port) {
  try {
    auto answer = send_datagram(dialer, encode(port)) ? receive_datagram(dialer) : std::nullopt;
    return answer && !answer->fds.empty() ? std::move(answer->fds.front()) : UniqueFd{};
  } catch (const std::runtime_error&) {  // No descriptor is left for it.
    return {};
  }
}

void answer_dials(int dialer, const std::string& path) {
  while (const auto request = receive_datagram(dialer)) {
    const auto socket = connect_unix(concat(path, '_', decode<std::uint32_t>(request->data)));
    const int fd = socket.get();
    send_datagram(dialer, request->data, {&fd, socket ? 1U : 0U});
  }
}

}  // namespace thaw
