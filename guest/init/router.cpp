#include "guest/init/router.h"

#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/syscall.h>

#include <cstring>

#include "base/address.h"
#include "base/io.h"
#include "guest/protocol/tunnel.h"

namespace thaw::init {
namespace {

using net::Address;

constexpr const char* kOwnNamespace = "/proc/self/ns/net";
constexpr const char* kInterface = "eth0";
constexpr std::uint32_t kMtu = 65520;
constexpr std::uint16_t kNameServerPort = 53;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// Both ends have this one, which an interface without ARP also sends to.
constexpr std::array<std::uint8_t, 6> kHardwareAddress{2, 0, 0, 0, 0, 1};

struct Subnet {
  const char *router, *guest;
  std::uint8_t family, bits;
};

constexpr std::array kSubnets{Subnet{exec::kRouterAddress, exec::kGuestAddress, AF_INET, 30},
                              Subnet{"2001:2::1", "2001:2::2", AF_INET6, 64}};

// While this lives, new sockets belong to another network namespace.
class InNamespace {
 public:
  InNamespace(int other, int back) : back_{back} { check(::setns(other, CLONE_NEWNET), "setns"); }
  InNamespace(const InNamespace&) = delete;
  InNamespace& operator=(const InNamespace&) = delete;
  ~InNamespace() { ::setns(back_, CLONE_NEWNET); }

 private:
  int back_;
};

UniqueFd new_namespace(int back) {
  const InNamespace same{back, back};
  check(::unshare(CLONE_NEWNET), "making a network namespace");
  return open_file(kOwnNamespace, O_RDONLY);
}

std::string attribute(std::uint16_t type, std::string_view data) {
  auto bytes = encode(rtattr{static_cast<std::uint16_t>(RTA_LENGTH(data.size())), type}).append(data);
  bytes.resize(RTA_ALIGN(bytes.size()));
  return bytes;
}

std::string bytes_of(const char* text) {
  const auto address = Address::parse(text).value_or(Address{});
  return encode(address.bytes).substr(address.is_four() ? sizeof(in6_addr) - sizeof(in_addr) : 0);
}

// Of the namespace that it was made in.
class Netlink {
 public:
  void ask(std::uint16_t type, const std::string& body, std::uint16_t flags = NLM_F_CREATE) const {
    const nlmsghdr header{.nlmsg_len = static_cast<std::uint32_t>(NLMSG_LENGTH(body.size())),
                          .nlmsg_type = type,
                          .nlmsg_flags = static_cast<std::uint16_t>(NLM_F_REQUEST | NLM_F_ACK | flags)};
    write_all(socket_.get(), encode(header) + body);
    struct {
      nlmsghdr header;
      nlmsgerr outcome;
    } answer{};
    while (answer.header.nlmsg_type != NLMSG_ERROR) check(::read(socket_.get(), &answer, sizeof answer), "netlink");
    if (answer.outcome.error != 0) throw std::system_error{-answer.outcome.error, std::generic_category()};
  }

  // Returns the interface's index.
  std::uint32_t raise(const char* name, unsigned flags = IFF_UP) const {
    const auto index = ::if_nametoindex(name);
    ask(RTM_SETLINK, encode(ifinfomsg{.ifi_index = static_cast<int>(index), .ifi_flags = flags, .ifi_change = flags}));
    return index;
  }

  void add_address(std::uint32_t interface, const Subnet& subnet, const char* address) const {
    const ifaddrmsg header{subnet.family, subnet.bits, IFA_F_NODAD, RT_SCOPE_UNIVERSE, interface};
    ask(RTM_NEWADDR, encode(header) + attribute(IFA_LOCAL, bytes_of(address)));
  }

  // Without a gateway, every address is local.
  void add_default_route(std::uint32_t interface, const Subnet& subnet, const char* gateway = nullptr) const {
    const bool is_local = gateway == nullptr;
    const rtmsg header{.rtm_family = subnet.family,
                       .rtm_table = RT_TABLE_MAIN,
                       .rtm_protocol = RTPROT_BOOT,
                       .rtm_scope = static_cast<std::uint8_t>(is_local ? RT_SCOPE_HOST : RT_SCOPE_UNIVERSE),
                       .rtm_type = static_cast<std::uint8_t>(is_local ? RTN_LOCAL : RTN_UNICAST)};
    ask(RTM_NEWROUTE, encode(header) + attribute(RTA_OIF, encode(interface)) +
                          (is_local ? "" : attribute(RTA_GATEWAY, bytes_of(gateway))));
  }

  void add_veth(int other_namespace) const {
    const auto end = encode(ifinfomsg{.ifi_flags = IFF_NOARP, .ifi_change = IFF_NOARP}) +
                     attribute(IFLA_IFNAME, kInterface) + attribute(IFLA_MTU, encode(kMtu)) +
                     attribute(IFLA_ADDRESS, encode(kHardwareAddress));
    const auto peer = attribute(VETH_INFO_PEER, end + attribute(IFLA_NET_NS_FD, encode(other_namespace)));
    ask(RTM_NEWLINK,
        end + attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "veth") + attribute(IFLA_INFO_DATA, peer)),
        NLM_F_CREATE | NLM_F_EXCL);
  }

  // The kernel would do what a new carrier takes some time later, and drop packets until then. A question hurries it.
  void await_carrier(std::uint32_t interface) const {
    ask(RTM_GETLINK, encode(ifinfomsg{.ifi_index = static_cast<int>(interface)}), 0);
  }

 private:
  UniqueFd socket_{check(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "making a netlink socket")};
};

// The kernel wants zeros in all that a command does not use.
int bpf(bpf_cmd command, const auto& fill) {
  bpf_attr arguments;  // NOLINT(*-member-init): braces would clear only its first member.
  std::memset(&arguments, 0, sizeof arguments);
  fill(arguments);
  return static_cast<int>(check(::syscall(SYS_bpf, command, &arguments, sizeof arguments), "bpf"));
}

std::uint64_t pointer(const void* place) { return reinterpret_cast<std::uintptr_t>(place); }

UniqueFd make_socket_map() {
  return UniqueFd{bpf(BPF_MAP_CREATE, [](bpf_attr& map) {
    map.map_type = BPF_MAP_TYPE_SOCKMAP;
    map.key_size = map.value_size = sizeof(std::uint32_t);
    map.max_entries = 1;
  })};
}

// Has every new connection in the namespace go to the map's one socket, for as long as the result is open.
UniqueFd steer(int name_space, int map) {
  constexpr std::uint8_t kCopy = BPF_ALU64 | BPF_MOV | BPF_X, kSet = BPF_ALU64 | BPF_MOV, kCall = BPF_JMP | BPF_CALL;
  constexpr std::uint8_t kContext = BPF_REG_6, kSocket = BPF_REG_7, kStack = BPF_REG_10;
  const auto code = std::to_array<bpf_insn>({
      {kCopy, kContext, BPF_REG_1, 0, 0},
      // socket = map[0]
      {BPF_ST | BPF_MEM | BPF_W, kStack, 0, -4, 0},
      {BPF_LD | BPF_DW, BPF_REG_1, BPF_PSEUDO_MAP_FD, 0, map},
      {},
      {kCopy, BPF_REG_2, kStack, 0, 0},
      {BPF_ALU64, BPF_REG_2, 0, 0, -4},
      {kCall, 0, 0, 0, BPF_FUNC_map_lookup_elem},
      // if (socket) assign it, which fails for what is not TCP, and release it
      {BPF_JMP | BPF_JEQ, BPF_REG_0, 0, 7, 0},
      {kCopy, kSocket, BPF_REG_0, 0, 0},
      {kCopy, BPF_REG_1, kContext, 0, 0},
      {kCopy, BPF_REG_2, kSocket, 0, 0},
      {kSet, BPF_REG_3, 0, 0, 0},
      {kCall, 0, 0, 0, BPF_FUNC_sk_assign},
      {kCopy, BPF_REG_1, kSocket, 0, 0},
      {kCall, 0, 0, 0, BPF_FUNC_sk_release},
      // return SK_PASS
      {kSet, BPF_REG_0, 0, 0, SK_PASS},
      {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
  });
  const UniqueFd loaded{bpf(BPF_PROG_LOAD, [&](bpf_attr& program) {
    program.prog_type = BPF_PROG_TYPE_SK_LOOKUP;
    program.expected_attach_type = BPF_SK_LOOKUP;
    program.insns = pointer(code.data());
    program.insn_cnt = code.size();
    program.license = pointer("");
  })};
  return UniqueFd{bpf(BPF_LINK_CREATE, [&](bpf_attr& link) {
    link.link_create.prog_fd = static_cast<std::uint32_t>(loaded.get());
    link.link_create.target_fd = static_cast<std::uint32_t>(name_space);
    link.link_create.attach_type = BPF_SK_LOOKUP;
  })};
}

}  // namespace

Router::Router()
    : guest_namespace_{open_file(kOwnNamespace, O_RDONLY)},
      own_namespace_{new_namespace(guest_namespace_.get())},
      listeners_{make_socket_map()},
      steering_{steer(own_namespace_.get(), listeners_.get())} {
  const Netlink guest;
  guest.add_veth(own_namespace_.get());
  const auto eth0 = guest.raise(kInterface);
  {
    const InNamespace inside{own_namespace_.get(), guest_namespace_.get()};
    const Netlink router;
    const auto loopback = router.raise("lo"), other_end = router.raise(kInterface);
    router.await_carrier(other_end);
    for (const auto& subnet : kSubnets) {
      router.add_address(other_end, subnet, subnet.router);
      router.add_default_route(loopback, subnet);
    }
    // No host answers a ping, and every datagram is refused at once.
    write_file("/proc/sys/net/ipv4/icmp_echo_ignore_all", "1");
    write_file("/proc/sys/net/ipv6/icmp/echo_ignore_all", "1");
    write_file("/proc/sys/net/ipv4/icmp_ratemask", "0");
    write_file("/proc/sys/net/ipv6/icmp/ratelimit", "0");
  }
  guest.await_carrier(eth0);
  for (const auto& subnet : kSubnets) {
    guest.add_address(eth0, subnet, subnet.guest);
    guest.add_default_route(eth0, subnet, subnet.router);
  }
}

UniqueFd Router::listen() const {
  const InNamespace inside{own_namespace_.get(), guest_namespace_.get()};
  UniqueFd socket{check(::socket(AF_INET6, SOCK_STREAM | kSocketFlags, 0), "making a socket")};
  const int on = 1;
  check(::setsockopt(socket.get(), IPPROTO_IP, IP_TRANSPARENT, &on, sizeof on), "answering from any address");
  check(::listen(socket.get(), SOMAXCONN), "listen");
  const std::uint32_t first = 0, value = static_cast<std::uint32_t>(socket.get());
  bpf(BPF_MAP_UPDATE_ELEM, [&](bpf_attr& update) {
    update.map_fd = static_cast<std::uint32_t>(listeners_.get());
    update.key = pointer(&first);
    update.value = pointer(&value);
  });
  return socket;
}

UniqueFd Router::bind_name_server() const {
  const InNamespace inside{own_namespace_.get(), guest_namespace_.get()};
  UniqueFd socket{check(::socket(AF_INET, SOCK_DGRAM | kSocketFlags, 0), "making a socket")};
  const net::SocketAddress address{Address::parse(exec::kRouterAddress).value_or(Address{}), kNameServerPort};
  check(::bind(socket.get(), address.get(), address.size), "bind");
  return socket;
}

}  // namespace thaw::init
