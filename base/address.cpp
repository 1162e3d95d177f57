#include "base/address.h"

#include <arpa/inet.h>

#include <cstring>

#include "base/text.h"

namespace thaw::net {
namespace {

constexpr std::size_t kFourAt = 12;
constexpr Address kMapped{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};

}  // namespace

std::optional<Address> Address::parse(std::string_view text) {
  const std::string whole{text};
  auto address = kMapped;
  const bool is_valid = ::inet_pton(AF_INET, whole.c_str(), &address.bytes.at(kFourAt)) == 1 ||
                        ::inet_pton(AF_INET6, whole.c_str(), address.bytes.data()) == 1;
  return is_valid && whole.find('\0') == std::string::npos ? std::optional{address} : std::nullopt;
}

std::optional<Address> Address::of(const sockaddr* address) {
  auto found = kMapped;
  if (address != nullptr && address->sa_family == AF_INET) {
    std::memcpy(&found.bytes.at(kFourAt), &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, sizeof(in_addr));
  } else if (address != nullptr && address->sa_family == AF_INET6) {
    std::memcpy(found.bytes.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, sizeof(in6_addr));
  } else {
    return std::nullopt;
  }
  return found;
}

bool Address::is_four() const { return Range{kMapped, 8 * kFourAt}.holds(*this); }

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(is_four() ? AF_INET : AF_INET6, &bytes.at(is_four() ? kFourAt : 0), text.data(), text.size());
}

SocketAddress::SocketAddress(const Address& address, std::uint16_t port) {
  sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port)};
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  std::memcpy(&four.sin_addr, &address.bytes.at(kFourAt), sizeof four.sin_addr);
  std::memcpy(&six.sin6_addr, address.bytes.data(), sizeof six.sin6_addr);
  size = address.is_four() ? sizeof four : sizeof six;
  std::memcpy(&storage, address.is_four() ? static_cast<const void*>(&four) : &six, size);
}

// Both families keep it in the same place.
std::uint16_t SocketAddress::port() const { return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port); }

std::optional<Range> Range::parse(std::string_view text) {
  const auto spelled = text.substr(0, text.find('/'));
  const auto first = Address::parse(spelled);
  if (!first) return std::nullopt;
  if (spelled.size() == text.size()) return Range{*first};
  const unsigned skipped = spelled.find(':') == std::string_view::npos ? 8 * kFourAt : 0;
  const auto bits = parse_number(text.substr(spelled.size() + 1));
  if (!bits || *bits > 128 - skipped) return std::nullopt;
  return Range{*first, skipped + static_cast<unsigned>(*bits)};
}

bool Range::holds(const Address& address) const {
  for (unsigned bit = 0; bit < bits; ++bit) {
    if (((first.bytes.at(bit / 8) ^ address.bytes.at(bit / 8)) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

}  // namespace thaw::net
