#include <sys/socket.h>

#include <atomic>
#include <csignal>

#include "base/socket.h"
#include "base/units.h"
#include "sandbox/exec/init_client.h"
#include "sandbox/exec/operation.h"
#include "tests/fuzz/protocol.h"

// Plays a hostile init, towards a session with operations of every kind.
namespace thaw::fuzz {
namespace {

using namespace std::chrono_literals;
using exec::Type;

// What the init has said for one operation.
struct Said {
  std::unique_ptr<Operation> operation;
  std::uint32_t id = 0;
  bool is_command = false, started = false, ended = false;
  std::string unread;
};

std::string any_console(Input& in) {
  const std::string start = in.pick({"", "thaw-init: ", "Kernel panic"});
  return start + in.text(16);
}

class Init {
 public:
  explicit Init(Input& in) : in_{in} {}

  unsigned run() {
    for (auto rounds = 1 + in_.below(6); rounds > 0; --rounds) {
      begin_operation();
      say(any_frames());
      if (!catches_up()) break;
      act(said_.at(in_.below(said_.size())));
    }
    // Last, because a damaged frame would swallow a marker.
    say(in_.damage(any_frames()));
    ::shutdown(sockets_.theirs.get(), SHUT_WR);
    while (session_->is_open()) std::this_thread::yield();
    return finish();
  }

 private:
  // Waits until the session has taken all that was said, which makes each run the same. Returns false if it has ended.
  bool catches_up() {
    Operation marker{*session_, exec::Sync{}};
    say(exec::pack(++last_id_, exec::Done{}));
    return marker.wait().status == Status::kExited;
  }

  void begin_operation() {
    auto& said = said_.emplace_back(Said{.id = ++last_id_});
    switch (in_.below(6)) {
      case 0: said.operation = std::make_unique<Operation>(*session_, exec::ReadFile{}); break;
      case 1: said.operation = std::make_unique<Operation>(*session_, exec::Walk{}); break;
      case 2: said.operation = std::make_unique<Operation>(*session_, exec::WriteFile{}); break;
      default:
        said.operation = std::make_unique<Operation>(*session_, exec::Exec{.timeout_ms = 3'600'000});
        said.is_command = true;
    }
  }

  std::string any_payload(Type type) {
    switch (type) {
      case Type::kHello: return encode(exec::Hello{in_.spoil(exec::kVersion)});
      case Type::kStarted: return encode(exec::Started{in_.any<std::int32_t>()});
      case Type::kInputCredit: return encode(exec::InputCredit{in_.spoil<std::uint32_t>(exec::kCreditStep)});
      case Type::kInputClosed: return "";
      case Type::kDone: return encode(in_.spoil(0U));
      case Type::kExited:
        return encode(exec::Exited{static_cast<exec::Exited::Reason>(in_.spoil(in_.below(6))),
                                   in_.spoil<std::uint8_t>(SIGKILL), in_.spoil(1UL), in_.spoil(1UL), in_.spoil(1UL),
                                   in_.spoil(1UL), in_.spoil(2UL)});
      default: return in_.below(8) == 1 ? std::string(in_.spoil(exec::kMaxData) % kMiB, 'x') : 'x' + in_.text(16);
    }
  }

  Type next_type(Said& said) {
    if (in_.rarely()) return Type{static_cast<std::uint8_t>(63 + in_.below(11))};
    if (said.is_command && !std::exchange(said.started, true)) return Type::kStarted;
    if (in_.below(6) == 1) return said.is_command ? Type::kExited : Type::kDone;
    return said.is_command ? in_.pick({Type::kStdout, Type::kStderr, Type::kReport, Type::kInputClosed})
                           : Type::kStdout;
  }

  std::string any_frames() {
    std::string frames;
    for (auto count = in_.below(6); count > 0; --count) {
      auto& said = said_.at(in_.below(said_.size()));
      if (said.ended && !in_.rarely()) continue;
      const auto type = next_type(said);
      const auto payload = in_.damage(any_payload(type));
      const bool is_output = type == Type::kStdout || type == Type::kStderr || type == Type::kReport;
      for (auto times = is_output && in_.rarely() ? in_.below(80) : 1; times > 0; --times) {
        frames += exec::pack({type, said.id, payload});
        if (is_output) said.unread += payload;
      }
      said.ended |= type == Type::kExited || type == Type::kDone;
    }
    return frames;
  }

  void say(std::string_view bytes) {
    const auto cut = in_.below(bytes.size() + 1);
    for (const auto part : {bytes.substr(0, cut), bytes.substr(cut)}) send_all(sockets_.theirs.get(), part);
  }

  void act(Said& said) {
    auto& operation = *said.operation;
    switch (in_.below(6)) {
      case 0: operation.detach(); break;
      case 1: operation.close_input(); break;
      case 2: write_input(said); break;
      default:
        while (!operation.falls_silent(0s)) {
          const auto piece = operation.read();
          if (!piece) break;
          if (piece->data.starts_with("thaw: cannot start")) continue;
          require(said.unread.starts_with(piece->data), "an operation gets its own output, in order");
          said.unread.erase(0, piece->data.size());
        }
    }
  }

  // Once, since the init here reads nothing, and the socket has room for that.
  void write_input(Said& said) {
    if (std::exchange(has_written_, true) || !said.operation->write(std::string(exec::kCreditStep, 'i'))) return;
    if (in_.flag()) say(exec::pack(said.id, exec::InputCredit{in_.spoil<std::uint32_t>(exec::kCreditStep)}));
  }

  unsigned finish() {
    const auto ending = Operation{*session_, exec::Exec{}}.wait();
    require(killed_ == ending.failure.starts_with("the guest broke the protocol"), "just a breach ends the VM");
    require(std::ranges::none_of(describe_failure(ending), [](unsigned char byte) { return byte < ' '; }),
            "the guest's last message cannot steer a terminal");
    unsigned exits = 0;
    for (auto& said : said_) {
      std::size_t kept = 0;
      while (const auto piece = said.operation->read()) kept += piece->data.size();
      require(kept <= 4 * kMiB, "unread output is bounded");
      const auto outcome = said.operation->wait();
      require(!outcome.signal || (*outcome.signal > 0 && *outcome.signal < NSIG), "a signal exists");
      require((outcome.status == Status::kVmFailure) == !outcome.failure.empty(), "a failure has a reason");
      require(outcome.metrics.start_ms >= 0 && outcome.metrics.wall_ms >= 0, "no time is negative");
      for (const auto& phase : outcome.phases) require(phase.start <= phase.end, "time runs forwards");
      exits += outcome.status == Status::kVmFailure ? 0 : 1;
    }
    return exits;
  }

  InitClient::Peer peer() {
    const auto clock = [](std::uint64_t tsc) { return Clock::time_point{Clock::duration{tsc >> 2}}; };
    return {.socket = sockets_.ours.get(),
            .kill = [this] { killed_ = true; },
            .stop_reason = [this] { return monitor::Stopped{"the guest reset", console_}; },
            .clock = in_.flag() ? GuestClock{clock} : GuestClock{}};
  }

  Input& in_;
  const std::string console_ = any_console(in_);  // The session's thread reads it.
  SocketPair sockets_{SOCK_STREAM};
  std::atomic<bool> killed_ = false;
  std::shared_ptr<InitClient> session_ = std::make_shared<InitClient>(peer(), InitClient::Connection::kRestored);
  std::vector<Said> said_;
  std::uint32_t last_id_ = 0;
  bool has_written_ = false;
};

}  // namespace

unsigned session(Input& in) { return Init{in}.run(); }

}  // namespace thaw::fuzz
