#include "tests/support/fake_driver.h"

namespace thaw::test {
namespace {

using virtio::Descriptor;
using virtio::Register;

constexpr std::uint64_t kBuffersStart = 2 * kMiB;
constexpr std::uint32_t kFound = virtio::kStatusAcknowledge | virtio::kStatusDriver;

}  // namespace

GuardedRam::GuardedRam(std::size_t size)
    : mapping_{Mapping::anonymous(size + 2 * kPageSize)}, bytes_{mapping_.bytes().subspan(kPageSize, size)} {
  for (const auto guard : {mapping_.bytes().first(kPageSize), mapping_.bytes().last(kPageSize)}) {
    check(::mprotect(guard.data(), guard.size(), PROT_NONE), "guarding RAM");
  }
  ::madvise(bytes_.data(), size, MADV_NOHUGEPAGE);  // Clearing one would take longer than most tests.
}

FakeDriver::FakeDriver(EventLoop& loop, VirtioDevice& device, std::uint64_t ram_size)
    : loop_{loop}, ram_{ram_size}, queues_(device.describe().queue_count) {
  restore_onto(device, {});
}

void FakeDriver::restore_onto(VirtioDevice& device, const TransportState& state) {
  transport_ = std::make_unique<VirtioMmio>(loop_, memory(), device, [this] { ++interrupts_; }, state);
  transport_->serve();
}

QueueLayout FakeDriver::layout(unsigned queue) {
  const GuestAddr base{0x10000ULL * (queue + 1)};
  return {.size = kQueueSize, .descriptors = base, .available = base + 0x2000, .used = base + 0x4000};
}

std::uint32_t FakeDriver::read(Register reg) const {
  std::uint32_t value = 0;
  transport_->read(static_cast<std::uint64_t>(reg), std::as_writable_bytes(std::span{&value, 1}));
  return value;
}

void FakeDriver::write(Register reg, std::uint32_t value) {
  transport_->write(static_cast<std::uint64_t>(reg), std::as_bytes(std::span{&value, 1}));
}

std::string FakeDriver::config(std::size_t size) const {
  std::string bytes(size, '?');
  transport_->read(static_cast<std::uint64_t>(Register::kConfig), std::as_writable_bytes(std::span{bytes}));
  return bytes;
}

void FakeDriver::negotiate(std::uint64_t features) {
  write(Register::kStatus, 0);
  write(Register::kStatus, kFound);
  for (const std::uint32_t half : {0U, 1U}) {
    write(Register::kDriverFeaturesSelect, half);
    write(Register::kDriverFeatures, static_cast<std::uint32_t>(features >> (32 * half)));
  }
  write(Register::kStatus, kFound | virtio::kStatusFeaturesOk);
}

void FakeDriver::set_up_queues() {
  for (unsigned queue = 0; queue < queues_.size(); ++queue) {
    const auto rings = layout(queue);
    for (const auto ring : {rings.available, rings.used})
      std::memset(memory().slice(ring, kPageSize).data(), 0, kPageSize);
    queues_[queue] = {};
    write(Register::kQueueSelect, queue);
    write(Register::kQueueSize, rings.size);
    write(Register::kQueueDescriptorsLow, static_cast<std::uint32_t>(rings.descriptors));
    write(Register::kQueueAvailableLow, static_cast<std::uint32_t>(rings.available));
    write(Register::kQueueUsedLow, static_cast<std::uint32_t>(rings.used));
    write(Register::kQueueReady, 1);
  }
}

void FakeDriver::go() { write(Register::kStatus, read(Register::kStatus) | virtio::kStatusDriverOk); }

void FakeDriver::start(std::uint64_t features) {
  negotiate(features);
  set_up_queues();
  go();
}

GuestAddr FakeDriver::allocate(std::size_t size) {
  if (next_buffer_ + size > kRamSize - kBuffersStart) next_buffer_ = 0;
  return GuestAddr{kBuffersStart + std::exchange(next_buffer_, next_buffer_ + size)};
}

void FakeDriver::submit(unsigned queue, const std::vector<std::string>& readable,
                        const std::vector<std::uint32_t>& writable) {
  auto& state = queues_.at(queue);
  auto& results = state.writable.emplace_back();
  const auto head = state.next_descriptor;
  const auto count = readable.size() + writable.size();
  for (std::size_t i = 0; i < count; ++i) {
    const bool writes = i >= readable.size();
    const auto size = writes ? writable[i - readable.size()] : static_cast<std::uint32_t>(readable[i].size());
    const auto addr = allocate(size);
    if (writes) {
      results.push_back(memory().slice(addr, size));
    } else {
      std::memcpy(memory().slice(addr, size).data(), readable[i].data(), size);
    }
    const auto index = std::exchange(state.next_descriptor, (state.next_descriptor + 1) % kQueueSize);
    const auto flags = (writes ? Descriptor::kWrite : 0) | (i + 1 < count ? Descriptor::kNext : 0);
    memory().store(layout(queue).descriptors + sizeof(Descriptor) * index,
                   Descriptor{addr, size, static_cast<std::uint16_t>(flags), state.next_descriptor});
  }
  publish(queue, head);
}

void FakeDriver::submit_raw(unsigned queue, const std::vector<Descriptor>& table, std::uint16_t head) {
  for (std::size_t i = 0; i < table.size(); ++i) {
    memory().store(layout(queue).descriptors + sizeof(Descriptor) * i, table[i]);
  }
  queues_.at(queue).writable.emplace_back();
  publish(queue, head);
}

void FakeDriver::publish(unsigned queue, std::uint16_t head) {
  const auto index = queues_.at(queue).available;
  memory().store(layout(queue).available + 4 + 2ULL * (index % kQueueSize), head);
  set_available_index(queue, static_cast<std::uint16_t>(index + 1));
}

void FakeDriver::set_available_index(unsigned queue, std::uint16_t index) {
  memory().store(layout(queue).available + 2, queues_.at(queue).available = index);
  kick(queue);
}

void FakeDriver::set_used_event(unsigned queue, std::uint16_t index) {
  memory().store(layout(queue).available + 4 + 2ULL * kQueueSize, index);
}

std::uint16_t FakeDriver::completed_count(unsigned queue) const {
  return memory().load<std::uint16_t>(layout(queue).used + 2);
}

std::optional<FakeDriver::Completion> FakeDriver::take_completion(unsigned queue) {
  auto& state = queues_.at(queue);
  if (state.taken == completed_count(queue)) return std::nullopt;
  const auto element = memory().load<virtio::UsedElement>(layout(queue).used + 4 + 8ULL * (state.taken++ % kQueueSize));
  Completion completion{.length = element.length};
  for (const auto part : state.writable.front()) {
    completion.written.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  state.writable.pop_front();
  return completion;
}

}  // namespace thaw::test
