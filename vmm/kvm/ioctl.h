#pragma once

#include <sys/ioctl.h>

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "base/error.h"
#include "vmm/kvm/api.h"

// Throws std::system_error, naming the request.
#define THAW_IOCTL(fd, request, argument) \
  ::thaw::check(::thaw::retry_interrupted([&] { return ::ioctl(fd, request, argument); }), #request)

namespace thaw {

inline void enable_capability(int fd, std::uint32_t capability, std::uint64_t argument) {
  kvm_enable_cap request{};
  request.cap = capability;
  request.args[0] = argument;
  THAW_IOCTL(fd, KVM_ENABLE_CAP, &request);
}

// One of KVM's structures that begin with a 32-bit count and end in that many entries.
template <typename Entry, std::size_t HeaderSize = 8>
class CountedArray {
 public:
  explicit CountedArray(std::size_t count) : bytes_(HeaderSize + count * sizeof(Entry)) {
    const auto header = static_cast<std::uint32_t>(count);
    std::memcpy(bytes_.data(), &header, sizeof header);
  }
  explicit CountedArray(std::span<const Entry> entries) : CountedArray{entries.size()} {
    if (!entries.empty()) std::memcpy(bytes_.data() + HeaderSize, entries.data(), entries.size_bytes());
  }

  void* data() { return bytes_.data(); }

  std::vector<Entry> entries() const {
    std::uint32_t count = 0;
    std::memcpy(&count, bytes_.data(), sizeof count);
    const auto* first = reinterpret_cast<const Entry*>(bytes_.data() + HeaderSize);
    return {first, first + count};
  }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace thaw
