#pragma once

#include <cstdint>
#include <string>

#include "base/unique_fd.h"
#include "devices/virtio_device.h"

namespace thaw {

struct BlockHeader {
  enum class Type : std::uint32_t { kRead = 0, kWrite = 1, kFlush = 4, kGetId = 8 };
  Type type;
  std::uint32_t reserved;
  std::uint64_t sector;
};

enum class BlockStatus : std::uint8_t { kOk = 0, kIoError = 1, kUnsupported = 2 };

// virtio-blk over a file. A last, partial sector of the file is not shown.
class Block final : public VirtioDevice {
 public:
  static constexpr std::uint64_t kSectorSize = 512;
  static constexpr std::uint64_t kFeatureReadOnly = 1 << 5;
  static constexpr std::uint64_t kFeatureFlush = 1 << 9;

  Block(UniqueFd file, bool read_only, std::string serial);

  std::uint64_t sectors() const { return sectors_; }
  bool read_only() const { return read_only_; }

  DeviceDescription describe() const override;
  bool serve(std::span<Virtqueue> queues, std::uint64_t features) override;
  void reset() override {}

 private:
  BlockStatus execute(Request& request, std::uint64_t features);
  BlockStatus transfer(const auto& call, std::uint64_t sector, Buffers& data) const;
  BlockStatus flush() const;

  UniqueFd file_;
  bool read_only_;
  std::uint64_t sectors_;
  std::string serial_;
};

}  // namespace thaw
