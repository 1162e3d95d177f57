#include "devices/vsock.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/codec.h"
#include "base/socket.h"
#include "tests/fuzz/input.h"
#include "tests/fuzz/targets.h"
#include "tests/support/fake_driver.h"
#include "tests/support/files.h"

// Plays both ends of the vsock device. No stream may be garbled or pass its credit, and no sound one may stall.
namespace thaw::fuzz {
namespace {

using Op = VsockHeader::Op;

constexpr unsigned kReceive = 0, kTransmit = 1;
constexpr std::uint32_t kOpenPort = 80, kLargePacket = 64 * kKiB;
constexpr VsockPorts kChannel{.host = 1024, .guest = 1};

struct Link {
  UniqueFd host;
  std::string owed_to_host, owed_to_guest;
  std::uint32_t delivered = 0, buffer_size = 0, forwarded = 0;  // The guest's credit.
  bool requested = false, open = false;
  bool sound = true;  // Neither side has shut down or reset.
};

class Ends {
 public:
  explicit Ends(Input& in) : in_{in} { driver_.start(); }

  unsigned run() {
    while (!in_.empty()) {
      step();
      take_packets();
    }
    settle();
    driver_.start();
    require(hosts_served() <= (links_.at(kChannel).open ? 0 : 1), "a reset closes every connection");
    return carried_;
  }

 private:
  void step() {
    const auto ports = in_.below(4) == 1 ? VsockPorts{kOpenPort, in_.below(3)}
                                         : std::next(links_.begin(), in_.below(links_.size()))->first;
    switch (in_.below(16)) {
      case 0:
      case 1: send_any(ports, links_.contains(ports) && links_[ports].requested ? Op::kResponse : Op::kRequest); break;
      case 2: send_any(ports, in_.pick({Op::kCreditUpdate, Op::kCreditRequest, Op::kShutdown, Op::kReset})); break;
      case 3:
      case 4:
      case 5: send_any(ports, Op::kData); break;
      case 6:
      case 7: host_writes(links_[ports]); break;
      case 8: host_reads(links_[ports]); break;
      case 9: seldom(ports); break;
      case 10: loop_.run_ready(); break;
      default: give_buffer(in_.spoil(in_.pick<std::uint32_t>({45, 100, 4096})) % (2 * kLargePacket));
    }
  }

  void seldom(VsockPorts ports) {
    if (in_.rarely()) return flood();
    switch (in_.below(4)) {
      case 0: return host_connects();
      case 1: return save_and_restore();
      case 2:
        for (auto left = in_.below(8); left > 0; --left) send(header_for(ports, Op::kData), kLargePacket);
        return;
      default:
        links_[ports].sound = false;
        ::shutdown(links_[ports].host.get(), in_.pick({SHUT_RD, SHUT_WR, SHUT_RDWR}));
    }
  }

  UniqueFd make_link(Link& link) {
    SocketPair pair{SOCK_STREAM};
    link = {.host = std::move(pair.ours)};
    return std::move(pair.theirs);
  }

  std::unique_ptr<Vsock> make_device(const VsockState& state) {
    const auto dial = [this](std::uint32_t port) {
      return port == kOpenPort ? make_link(links_[sending_]) : UniqueFd{};
    };
    return std::make_unique<Vsock>(loop_, VsockHost{make_link(links_[kChannel]), kChannel.host, dial}, state);
  }

  std::string any_data(std::size_t size) {
    static const auto noise = test::random_bytes(kLargePacket + 256, 1);
    return noise.substr(++stamp_ % 256, size);
  }

  VsockHeader header_for(VsockPorts ports, Op op) {
    return {.source_cid = VsockHeader::kGuestCid,
            .destination_cid = VsockHeader::kHostCid,
            .source_port = ports.guest,
            .destination_port = ports.host,
            .length = op == Op::kData ? kLargePacket : 0,
            .op = op,
            .buffer_size = VsockConnection::kBufferSize,
            .forwarded = links_.contains(ports) ? links_[ports].delivered : 0};
  }

  void send_any(VsockPorts ports, Op op) {
    auto header = header_for(ports, Op{in_.spoil(static_cast<std::uint16_t>(op))});
    const auto size = op == Op::kData ? in_.below(200) : 0;
    header.length = in_.spoil(size);
    header.flags = in_.below(8);
    header.buffer_size = in_.spoil(in_.pick<std::uint32_t>({VsockConnection::kBufferSize, 100, 1}));
    header.forwarded = in_.spoil(header.forwarded);
    if (in_.below(8) == 1) {
      header.source_cid = in_.spoil(header.source_cid);
      header.destination_cid = in_.spoil(header.destination_cid);
      header.destination_port = in_.spoil(header.destination_port);
      header.type = in_.spoil(header.type);
    }
    if (header.destination_port == kChannel.host) header.source_port = kChannel.guest;
    send(header, size);
  }

  void send(const VsockHeader& header, std::size_t size = 0) {
    sending_ = {.host = header.destination_port, .guest = header.source_port};
    const auto data = any_data(size);
    driver_.submit(kTransmit, {encode(header), data}, {});
    // Untaken resets stall the queue, until the guest takes some.
    for (unsigned turn = 0; !driver_.needs_reset() && !driver_.take_completion(kTransmit); ++turn) {
      require(turn <= 2 * Vsock::kMaxConnections, "a guest that takes its resets can send");
      take_packets();
      driver_.submit(kReceive, {}, {100});
      loop_.run_ready();
    }
    require(driver_.needs_reset() == (header.length > size) || has_short_buffer_, "just a false length is a fault");
    const auto found = links_.find(sending_);
    if (found != links_.end() && header.source_cid == VsockHeader::kGuestCid &&
        header.destination_cid == VsockHeader::kHostCid && header.type == VsockHeader::kStream) {
      note_sent(found->second, header, data);
    }
    take_packets();
  }

  static void note_sent(Link& link, const VsockHeader& header, const std::string& data) {
    link.buffer_size = header.buffer_size;
    link.forwarded = header.forwarded;
    if (header.op == Op::kResponse && std::exchange(link.requested, false)) link.open = true;
    if (header.op == Op::kData && link.open) link.owed_to_host += data.substr(0, header.length);
    if (header.op == Op::kShutdown || header.op == Op::kReset) link.sound = false;
  }

  void give_buffer(std::uint32_t size) {
    if (buffers_given_ >= 16) return;
    ++buffers_given_;
    has_short_buffer_ |= size <= sizeof(VsockHeader);
    const auto first = in_.below(std::min(size, 60U) + 1);
    driver_.submit(kReceive, {}, {first, size - first});
  }

  bool take_packets() {
    bool took = false;
    while (const auto completion = driver_.take_completion(kReceive)) {
      took = true;
      buffers_given_ -= std::min(buffers_given_, 1U);
      const auto header = decode<VsockHeader>(completion->written.substr(0, sizeof(VsockHeader)));
      require(completion->length == sizeof header + header.length && completion->length <= completion->written.size(),
              "a packet fits its buffer");
      require(header.source_cid == VsockHeader::kHostCid && header.destination_cid == VsockHeader::kGuestCid,
              "a packet is from the host to the guest");
      note_received(header, std::string_view{completion->written}.substr(sizeof header, header.length));
    }
    if (!driver_.needs_reset()) return took;
    driver_.start();
    buffers_given_ = 0;
    has_short_buffer_ = false;
    for (auto& [ports, link] : links_) link.sound = false;
    return false;
  }

  void note_received(const VsockHeader& header, std::string_view data) {
    const VsockPorts ports{.host = header.source_port, .guest = header.destination_port};
    if (header.op == Op::kRequest) {
      links_[ports] = std::move(connecting_.at(ports.guest));
      links_[ports].requested = true;
      links_[ports].owed_to_host = concat("OK ", ports.host, '\n');
    }
    if (header.op == Op::kReset && !links_.contains(ports)) return;
    auto& link = links_.at(ports);
    if (header.op == Op::kResponse) link.open = true;
    if (header.op == Op::kReset || header.op == Op::kShutdown) link.sound = false;
    if (header.op != Op::kData) return require(data.empty(), "only a data packet has data");
    require(link.open && link.owed_to_guest.starts_with(data), "the guest gets what the host wrote");
    const std::uint64_t in_flight = link.delivered - link.forwarded;
    require(!data.empty() && in_flight + data.size() <= link.buffer_size, "the host keeps to its credit");
    link.owed_to_guest.erase(0, data.size());
    link.delivered += header.length;
    ++carried_;
  }

  void host_writes(Link& link) {
    const auto data = any_data(in_.rarely() ? kLargePacket : in_.below(256));
    const auto count = ::send(link.host.get(), data.data(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count > 0) link.owed_to_guest.append(data, 0, static_cast<std::size_t>(count));
  }

  bool host_reads(Link& link) {
    const auto count = ::recv(link.host.get(), buffer_.data(), buffer_.size(), MSG_DONTWAIT);
    if (count <= 0) return false;
    const std::string_view data{buffer_.data(), static_cast<std::size_t>(count)};
    require(link.owed_to_host.starts_with(data), "the host gets what the guest sent");
    link.owed_to_host.erase(0, data.size());
    ++carried_;
    return true;
  }

  void host_connects() {
    const auto port = static_cast<std::uint32_t>(connecting_.size());
    if (port < 16) device_->connect(make_link(connecting_[port]), port, true);
  }

  std::size_t hosts_served() const {
    return static_cast<std::size_t>(std::ranges::count_if(links_, [](const auto& entry) {
      pollfd wait{.fd = entry.second.host.get(), .events = 0, .revents = 0};
      return entry.second.host && ::poll(&wait, 1, 0) == 0;
    }));
  }

  void flood() {
    if (std::exchange(flooded_, true)) return;
    const auto port = in_.pick({kOpenPort, kOpenPort + 1});
    for (std::uint32_t i = 0; i < Vsock::kMaxConnections + 4; ++i) send(header_for({port, i}, Op::kRequest));
    require(hosts_served() <= Vsock::kMaxConnections + 1, "connections are bounded");  // And the unused channel.
  }

  void save_and_restore() {
    loop_.run_ready();
    take_packets();
    VsockState state;
    try {
      state = decode<VsockState>(encode(device_->state()));
    } catch (const RequestError&) {
      return;  // The channel is busy.
    }
    const auto old = std::move(links_.at(kChannel));
    links_.clear();
    auto restored = make_device(state);
    if (state.channel) {
      links_[kChannel] = {.host = std::move(links_[kChannel].host),
                          .delivered = old.delivered,
                          .buffer_size = old.buffer_size,
                          .forwarded = old.forwarded,
                          .open = true};
    }
    driver_.restore_onto(*restored, driver_.transport().state());
    device_ = std::move(restored);
  }

  // Both ends take all that comes.
  void settle() {
    const auto is_owed = [](const Link& link) {
      return link.open && link.sound && !(link.owed_to_host.empty() && link.owed_to_guest.empty());
    };
    for (auto& [ports, link] : links_) {
      for (unsigned idle_turns = 0; is_owed(link); ++idle_turns) {
        require(idle_turns < 3, "a sound connection does not stall");
        give_buffer(kLargePacket + 100);
        loop_.run_ready();
        if (take_packets() || host_reads(link)) idle_turns = 0;
        send(header_for(ports, Op::kCreditUpdate));
        if (std::exchange(carried_before_, carried_) != carried_) idle_turns = 0;
      }
    }
  }

  Input& in_;
  std::map<VsockPorts, Link> links_;
  std::map<std::uint32_t, Link> connecting_;  // By the guest's port, until the request names the host's.
  VsockPorts sending_;
  EventLoop loop_;
  std::unique_ptr<Vsock> device_ = make_device({});
  test::FakeDriver driver_{loop_, *device_};
  std::string buffer_ = std::string(kLargePacket, '\0');
  unsigned stamp_ = 0, carried_ = 0, carried_before_ = 0, buffers_given_ = 0;
  bool has_short_buffer_ = false, flooded_ = false;
};

}  // namespace

unsigned vsock(std::string_view bytes) {
  Input in{bytes};
  return Ends{in}.run();
}

}  // namespace thaw::fuzz
