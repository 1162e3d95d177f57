#include "guest/init/names.h"

#include <utility>

#include "base/text.h"

namespace thaw::init {
namespace {

using namespace std::string_view_literals;

// RFC 1035, section 4.1.
constexpr std::size_t kFlagsAt = 2, kCountsAt = 4, kHeaderSize = 12, kMaxLabel = 63;
constexpr char kNotAQuery = '\xf8', kWantsRecursion = 1, kResponse = '\x80', kOffersRecursion = '\x80';
constexpr auto kOneQuestion = "\0\1"sv, kAddressQuestion = "\0\1\0\1"sv;
// The question's name, type A, class IN, a minute to live, and four bytes.
constexpr auto kAddressRecord = "\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4"sv;

net::Address stand_in(std::size_t number) {
  return net::Address::parse(concat("198.19.", number / 256, '.', number % 256)).value_or(net::Address{});
}

}  // namespace

std::optional<Question> Question::parse(std::string_view datagram) {
  if (datagram.size() < kHeaderSize || (datagram[kFlagsAt] & kNotAQuery) != 0 ||
      !datagram.substr(kCountsAt).starts_with(kOneQuestion)) {
    return std::nullopt;
  }
  std::vector<std::string> labels;
  auto at = kHeaderSize;
  while (at < datagram.size() && datagram[at] != 0) {
    const std::size_t size = static_cast<unsigned char>(datagram[at]);
    if (size > kMaxLabel) return std::nullopt;
    labels.push_back(lower_case(datagram.substr(at + 1, size)));
    at += size + 1;
  }
  const auto end = at + 1 + kAddressQuestion.size();
  if (end > datagram.size()) return std::nullopt;
  Question question;
  question.asked_ = datagram.substr(0, end);
  const bool is_plain =
      joined(labels, "").find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string::npos;
  if (is_plain && question.asked_.ends_with(kAddressQuestion)) question.host_ = joined(labels, ".");
  return question;
}

std::string Question::answer(Verdict verdict, const std::optional<net::Address>& address) const {
  auto bytes = asked_;
  bytes[kFlagsAt] = static_cast<char>(kResponse | (bytes[kFlagsAt] & kWantsRecursion));
  bytes[kFlagsAt + 1] = static_cast<char>(kOffersRecursion | static_cast<char>(verdict));
  bytes.replace(kCountsAt, kHeaderSize - kCountsAt, address ? "\0\1\0\1\0\0\0\0"sv : "\0\1\0\0\0\0\0\0"sv);
  if (address) bytes.append(kAddressRecord).append(address->bytes.end() - 4, address->bytes.end());
  return bytes;
}

net::Address StandIns::address_of(const std::string& name) {
  const auto [entry, is_new] = numbers_.try_emplace(name, next_);
  if (is_new) {
    if (next_ == names_.size()) names_.emplace_back();
    numbers_.erase(std::exchange(names_[next_++], name));
  }
  return stand_in(entry->second);
}

std::string StandIns::host_at(const net::Address& address) const {
  const std::size_t number = address.bytes[14] * 256U + address.bytes[15];
  return number < names_.size() && address == stand_in(number) ? names_[number] : address.text();
}

}  // namespace thaw::init
