#include "devices/block.h"

#include "base/codec.h"
#include "base/io.h"

namespace thaw {
namespace {

constexpr std::uint32_t kDeviceId = 2;
constexpr std::uint64_t kFeatureSegmentLimit = 1 << 2;
constexpr std::uint32_t kMaxSegments = Virtqueue::kMaxSize - 2;  // Less the header and the status.
constexpr std::size_t kSerialSize = 20;

}  // namespace

Block::Block(UniqueFd file, bool read_only, std::string serial)
    : file_{std::move(file)},
      read_only_{read_only},
      sectors_{file_size(file_.get()) / kSectorSize},
      serial_{std::move(serial)} {
  serial_.resize(kSerialSize);
}

DeviceDescription Block::describe() const {
  constexpr std::uint32_t kNoSegmentSizeLimit = 0;
  return {.id = kDeviceId,
          .features = kFeatureSegmentLimit | (read_only_ ? kFeatureReadOnly : kFeatureFlush),
          .queue_count = 1,
          .config = encode(sectors_, kNoSegmentSizeLimit, kMaxSegments)};
}

bool Block::serve(std::span<Virtqueue> queues, std::uint64_t features) {
  auto& queue = queues.front();
  for (std::uint32_t served = 0; served < Virtqueue::kMaxSize; ++served) {
    auto request = queue.peek();
    if (!request) return false;
    auto& status = request->writer.take_last_byte();
    status = static_cast<std::byte>(execute(*request, features));
    queue.complete(*request, request->writer.consumed() + 1);
  }
  return true;
}

BlockStatus Block::transfer(const auto& call, std::uint64_t sector, Buffers& data) const {
  if (data.size() % kSectorSize != 0 || sector > sectors_ || data.size() / kSectorSize > sectors_ - sector) {
    return BlockStatus::kIoError;
  }
  for (auto offset = static_cast<off_t>(sector * kSectorSize); data.size() > 0;) {
    const auto count = retry_interrupted(
        [&] { return call(file_.get(), data.pieces().data(), static_cast<int>(data.pieces().size()), offset); });
    if (count <= 0) return BlockStatus::kIoError;
    data.skip(static_cast<std::size_t>(count));
    offset += count;
  }
  return BlockStatus::kOk;
}

BlockStatus Block::flush() const {
  return read_only_ || ::fdatasync(file_.get()) == 0 ? BlockStatus::kOk : BlockStatus::kIoError;
}

BlockStatus Block::execute(Request& request, std::uint64_t features) {
  const auto header = request.reader.read<BlockHeader>();
  switch (header.type) {
    case BlockHeader::Type::kRead:
      if (request.reader.size() > 0) return BlockStatus::kIoError;
      return transfer(::preadv, header.sector, request.writer);
    case BlockHeader::Type::kWrite: {
      if (read_only_ || request.writer.size() > 0) return BlockStatus::kIoError;
      const auto status = transfer(::pwritev, header.sector, request.reader);
      // A driver that cannot ask for a flush counts on each write being stable.
      return status == BlockStatus::kOk && (features & kFeatureFlush) == 0 ? flush() : status;
    }
    case BlockHeader::Type::kFlush: return flush();
    case BlockHeader::Type::kGetId:
      if (request.writer.size() < kSerialSize) return BlockStatus::kIoError;
      request.writer.write(std::as_bytes(std::span{serial_}));
      return BlockStatus::kOk;
  }
  return BlockStatus::kUnsupported;
}

}  // namespace thaw
