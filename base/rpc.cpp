#include "base/rpc.h"

#include "base/io.h"
#include "base/units.h"

namespace thaw::rpc {
namespace {

// Stands for the message in its last descriptor.
using InFile = Empty<std::uint8_t{255}>;

constexpr std::size_t kMaxFailureText = 4 * kKiB, kMaxInFile = 64 * kMiB;

}  // namespace

Failed Failed::of(const std::exception& error) {
  return {kind_of(error), std::string{std::string_view{error.what()}.substr(0, kMaxFailureText)}};
}

// No errno travels, but the text of a failed call ends with its own.
void Failed::raise() const {
  for (const int error : {ENOSPC, EDQUOT, EFBIG, ENOMEM, EMFILE, ENFILE}) {
    const bool is_hosts = kind == ErrorKind::kHost || kind == ErrorKind::kCapacity;
    if (is_hosts && message.ends_with(describe_errno(error))) throw CapacityError{error, printable(message)};
  }
  throw_error(kind, printable(message));
}

int Message::fd(std::size_t index) const {
  if (index >= fds.size()) throw RequestError{"a message came with too few files"};
  return fds[index].get();
}

bool send_packed(int socket, const std::string& packed, std::span<const int> fds) {
  if (packed.size() <= Datagram::kMaxBytes) return send_datagram(socket, packed, fds);
  const auto file = memory_file(packed);
  std::vector<int> all{fds.begin(), fds.end()};
  all.push_back(file.get());
  return send_datagram(socket, pack(InFile{}), all);
}

std::optional<Message> receive(int socket, Size size, Clock::time_point deadline) {
  if (deadline != Clock::time_point::max() && !becomes_readable(socket, deadline)) return std::nullopt;
  auto datagram = receive_datagram(socket);
  if (!datagram) return std::nullopt;
  Message message{std::move(*datagram)};
  if (size == Size::kAny && message.is<InFile>() && !message.fds.empty()) {
    message.data = read_whole(message.fds.back().get(), kMaxInFile);
    message.fds.pop_back();
  }
  return message;
}

}  // namespace thaw::rpc
