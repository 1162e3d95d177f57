#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"

// What the init's name server knows. It never learns a real address: each name that the host accepts gets a stand-in,
// so that a connection to that can be asked for by its name.
namespace thaw::init {

// A DNS query with one question.
class Question {
 public:
  enum class Verdict : std::uint8_t { kKnown = 0, kFailed = 2, kUnknown = 3 };

  static std::optional<Question> parse(std::string_view datagram);

  // In lower case. Empty unless the question is for the IPv4 address of something that could be a host.
  const std::string& host() const { return host_; }
  std::string answer(Verdict verdict, const std::optional<net::Address>& address = std::nullopt) const;

 private:
  std::string asked_, host_;
};

// From 198.19.0.0/16. Once those run out, the oldest is taken back.
class StandIns {
 public:
  net::Address address_of(const std::string& name);
  std::string host_at(const net::Address& address) const;  // Any other address stands for itself.

 private:
  std::vector<std::string> names_;
  std::map<std::string, std::uint16_t> numbers_;
  std::uint16_t next_ = 0;
};

}  // namespace thaw::init
