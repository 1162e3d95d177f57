#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/byte_queue.h"
#include "base/codec.h"

// The exec protocol, between libthaw and `thaw-init`, over a vsock stream.
//
// A frame is a header and a payload. The host numbers its operations, which run concurrently; each begins with one of
// the requests below and ends with Exited or Done. Streams are paced by credit, so that one stalled operation holds up
// no other, and neither side has to buffer without bound.
namespace thaw::exec {

constexpr std::uint32_t kVersion = 1;

// The init dials this port on the host at boot, and again if that connection is lost, as it is when another monitor
// restores the guest. It also listens on it. It opens each connection with Hello.
constexpr std::uint32_t kPort = 1024;

constexpr std::size_t kMaxData = 64 * 1024UL;
constexpr std::size_t kMaxRequest = 4 * 1024 * 1024UL;

// The credit that an operation starts with. Input costs its size.
constexpr std::size_t kInputWindow = 512 * 1024UL, kOutputWindow = 512 * 1024UL;
constexpr std::size_t kCreditStep = 128 * 1024UL;  // The least that is given back, since each frame costs VM exits.
constexpr std::size_t output_cost(std::size_t size) { return size + 64; }

// Once a command has ended, what its pipes still hold is sent without credit, up to this much for each.
constexpr std::size_t kMaxDrain = 1024 * 1024UL;

enum class Type : std::uint8_t {
  // From the host. Requests:
  kWake = 1,
  kSync = 2,
  kExec = 3,
  kWriteFile = 4,
  kPreload = 5,
  // Within an operation:
  kInput = 32,  // Raw bytes.
  kInputEnd = 33,
  kOutputCredit = 34,
  kSignal = 35,

  // From the guest.
  kHello = 64,
  kStarted = 65,
  kStdout = 66,  // Raw bytes.
  kStderr = 67,  // Raw bytes.
  kInputCredit = 68,
  kInputClosed = 69,
  kExited = 70,
  kDone = 71,
};

template <Type T>
struct Empty {
  static constexpr Type kType = T;
  void fields(auto& /*codec*/) {}
};

template <Type T>
struct Credit {
  static constexpr Type kType = T;
  std::uint32_t amount = 0;
  void fields(auto& codec) { codec(amount); }
};

// Makes a clone unique. It has no answer: if it fails, the guest stops rather than run anything.
struct Wake {
  static constexpr Type kType = Type::kWake;
  std::int64_t unix_ns = 0;
  std::array<std::uint8_t, 32> seed{};
  void fields(auto& codec) { codec(unix_ns, seed); }
};

// Has the init do now what it would otherwise do for the next command. After its Done, the connection is idle.
using Sync = Empty<Type::kSync>;

// Reads whole files into the page cache, in this order. One that is missing is skipped.
struct Preload {
  static constexpr Type kType = Type::kPreload;
  std::vector<std::string> paths;
  void fields(auto& codec) { codec(paths); }
};

struct User {
  std::uint32_t uid = 0, gid = 0;
  bool operator==(const User&) const = default;
  void fields(auto& codec) { codec(uid, gid); }
};

struct Exec {
  static constexpr Type kType = Type::kExec;
  std::vector<std::string> argv, env;
  std::string workdir;
  User user;
  std::uint64_t timeout_ms = 0;
  bool has_input = true;
  void fields(auto& codec) { codec(argv, env, workdir, user, timeout_ms, has_input); }
};

// The operation's input becomes the file's contents.
struct WriteFile {
  static constexpr Type kType = Type::kWriteFile;
  std::string path;
  User user;
  std::uint32_t mode = 0;
  void fields(auto& codec) { codec(path, user, mode); }
};

using InputEnd = Empty<Type::kInputEnd>;
using OutputCredit = Credit<Type::kOutputCredit>;

// To the command's process group. SIGKILL reaches all that it has started.
struct Signal {
  static constexpr Type kType = Type::kSignal;
  std::int32_t number = 0;
  void fields(auto& codec) { codec(number); }
};

struct Hello {
  static constexpr Type kType = Type::kHello;
  std::uint32_t version = kVersion;
  void fields(auto& codec) { codec(version); }
};

// Comes before the command's other frames, and waits up to 10 ms to travel with them.
struct Started {
  static constexpr Type kType = Type::kStarted;
  std::int32_t pid = 0;
  void fields(auto& codec) { codec(pid); }
};

using InputCredit = Credit<Type::kInputCredit>;
using InputClosed = Empty<Type::kInputClosed>;

// Follows all of the command's output.
struct Exited {
  enum class Reason : std::uint8_t { kExit = 0, kSignal = 1, kTimeout = 2, kOutOfMemory = 3 };

  static constexpr Type kType = Type::kExited;
  Reason reason = Reason::kExit;
  std::uint8_t number = 0;  // The exit code, or else the signal.
  std::uint64_t wall_us = 0, cpu_us = 0, max_memory_bytes = 0;
  std::uint64_t begun_tsc = 0, ended_tsc = 0;  // By which the host places the command on its own clock.
  void fields(auto& codec) { codec(reason, number, wall_us, cpu_us, max_memory_bytes, begun_tsc, ended_tsc); }
};

// Ends an operation that is no command, or a command that could not be started.
struct Done {
  static constexpr Type kType = Type::kDone;
  std::int32_t error = 0;  // An errno.
  void fields(auto& codec) { codec(error); }
};

struct [[gnu::packed]] Header {
  std::uint32_t size;  // Of the payload.
  std::uint32_t operation;
  Type type;
};

struct Frame {
  Type type{};
  std::uint32_t operation = 0;
  std::string_view payload;
};

inline std::string pack(const Frame& frame) {
  auto bytes = encode(Header{static_cast<std::uint32_t>(frame.payload.size()), frame.operation, frame.type});
  return bytes += frame.payload;
}

template <typename Message>
std::string pack(std::uint32_t operation, const Message& message) {
  return pack(Frame{Message::kType, operation, encode(message)});
}

// The next whole frame, which is valid until more is pushed. Throws BadInput for one above `max_payload`.
inline std::optional<Frame> take_frame(ByteQueue& received, std::size_t max_payload) {
  const auto bytes = received.view();
  if (bytes.size() < sizeof(Header)) return std::nullopt;
  const auto header = decode<Header>(bytes.substr(0, sizeof(Header)));
  const std::size_t size = header.size;
  if (size > max_payload) throw BadInput{"a frame of ", size, " bytes"};
  if (bytes.size() - sizeof(Header) < size) return std::nullopt;
  received.pop(sizeof(Header) + size);
  return Frame{header.type, header.operation, bytes.substr(sizeof(Header), size)};
}

}  // namespace thaw::exec
