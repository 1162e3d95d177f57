#include <array>

#include "base/codec.h"
#include "tests/fuzz/input.h"
#include "tests/fuzz/targets.h"
#include "tests/support/fake_driver.h"

// The rings and the MMIO registers, under a device that holds each chain to a second reading of the specification.
namespace thaw::fuzz {
namespace {

using test::FakeDriver;
using virtio::Descriptor;
using virtio::Register;

constexpr auto kTable = FakeDriver::kScratch, kData = FakeDriver::kScratch + kPageSize;

// Readable pieces, then writable ones.
using Chain = std::array<std::vector<std::pair<void*, std::size_t>>, 2>;

bool in_ram(GuestAddr addr, std::uint32_t length) {
  const auto start = static_cast<std::uint64_t>(addr);
  if (start == GuestMemory::kHoleEnd) return length == 0;  // RAM above the hole is empty.
  return start <= FakeDriver::kRamSize && start + length <= FakeDriver::kRamSize;
}

// None, if the chain is against the rules.
std::optional<Chain> expected_chain(GuestMemory memory, const QueueLayout& layout, std::uint16_t index, bool indirect) {
  std::vector<Descriptor> list;
  Descriptor table{.addr = layout.descriptors, .length = layout.size * 16};
  for (unsigned read = 0;
       list.empty() || list.back().has(Descriptor::kNext) || list.back().has(Descriptor::kIndirect);) {
    if (++read > Virtqueue::kMaxSize + 1 || index >= table.length / 16) return std::nullopt;
    const auto next = list.emplace_back(memory.load<Descriptor>(table.addr + 16ULL * index));
    if (!in_ram(next.addr, next.length)) return std::nullopt;
    index = next.next;
    if (!next.has(Descriptor::kIndirect)) continue;
    if (!std::exchange(indirect, false) || next.has(Descriptor::kNext) || next.length % 16 != 0) return std::nullopt;
    table = next;
    index = 0;
  }
  std::erase_if(list, [](const Descriptor& entry) { return entry.has(Descriptor::kIndirect); });
  if (!std::ranges::is_sorted(list, {}, [](auto entry) { return entry.has(Descriptor::kWrite); })) return std::nullopt;
  Chain chain;
  std::uint64_t total = 0;
  for (const auto& entry : list) {
    total += entry.length;
    if (entry.length == 0) continue;
    chain.at(entry.has(Descriptor::kWrite) ? 1 : 0).emplace_back(memory.slice(entry.addr, 0).data(), entry.length);
  }
  return total < 4 * kGiB ? std::optional{chain} : std::nullopt;
}

class Checker final : public VirtioDevice {
 public:
  DeviceDescription describe() const override { return {.id = 42, .features = 1, .queue_count = 2, .config = "abcd"}; }
  void reset() override {}

  bool serve(std::span<Virtqueue> queues, std::uint64_t features) override {
    require(!driver->needs_reset(), "a device that needs a reset serves nothing");
    require((features & ~driver_may_choose()) == 0, "the features were offered");
    bool more = false;
    // A chain may write to its own ring, and so never end.
    for (auto& queue : queues) more = (served < kMostServed && serve_one(queue, features)) || more;
    return more;
  }

  static std::uint64_t driver_may_choose() {
    return 1 | virtio::kFeatureVersion1 | virtio::kFeatureIndirect | virtio::kFeatureEventIndex;
  }

  const FakeDriver* driver = nullptr;
  unsigned served = 0;

 private:
  static constexpr unsigned kMostServed = 600;

  bool serve_one(Virtqueue& queue, std::uint64_t features) {
    const auto memory = driver->memory();
    const auto [layout, ready, next] = queue.state();
    std::optional<VirtioRequest> request;
    bool refused = false;
    try {
      request = queue.peek();
    } catch (const GuestFault&) {
      refused = true;
    }

    // Afterwards, since the event index that `peek` writes may lie anywhere.
    const auto pending = static_cast<std::uint16_t>(memory.load<std::uint16_t>(layout.available + 2) - next);
    const auto head = memory.load<std::uint16_t>(layout.available + 4 + 2ULL * (next % layout.size));
    std::optional<Chain> chain;
    if (pending > 0 && pending <= layout.size) {
      chain = expected_chain(memory, layout, head, (features & virtio::kFeatureIndirect) != 0);
    }
    require(refused == (pending > 0 && !chain), "just what breaks the rules is refused");
    if (refused) throw GuestFault{"as expected"};
    require(request.has_value() == chain.has_value(), "just what is available is served");
    if (!request) return false;
    require(request->head == head && matches(request->reader, chain->at(0)) && matches(request->writer, chain->at(1)),
            "a request is its chain");

    std::vector<std::byte> bytes(std::min({request->reader.size(), request->writer.size(), std::size_t{256}}));
    request->reader.read(bytes);
    request->writer.write(bytes);
    queue.complete(*request, request->writer.consumed());
    const auto used = memory.load<virtio::UsedElement>(layout.used + 4 + 8ULL * (next % layout.size));
    require(used.head == head && used.length == bytes.size(), "the used ring names the request");
    require(memory.load<std::uint16_t>(layout.used + 2) == static_cast<std::uint16_t>(next + 1), "the index moves on");
    ++served;
    return true;
  }

  static bool matches(const Buffers& buffers, const Chain::value_type& pieces) {
    std::size_t size = 0;
    for (const auto& piece : pieces) size += piece.second;
    const auto as_pair = [](const iovec& piece) { return std::pair{piece.iov_base, piece.iov_len}; };
    return size == buffers.size() && std::ranges::equal(buffers.pieces(), pieces, {}, as_pair);
  }
};

GuestAddr any_place(Input& in) {
  const auto rings = FakeDriver::layout(in.below(2));
  const auto base =
      in.pick({kData, kData, kData, kData, kData, kTable, rings.descriptors, rings.available, rings.used});
  if (in.rarely()) return GuestAddr{FakeDriver::kRamSize - in.below(256)};
  return GuestAddr{in.spoil(static_cast<std::uint64_t>(base + in.below(64)))};
}

std::vector<Descriptor> any_chain(Input& in) {
  // The long ones come near the limits on steps and on bytes.
  const bool is_long = in.rarely();
  std::vector<Descriptor> table(is_long ? Virtqueue::kMaxSize - in.below(4) : 1 + in.below(4));
  const auto readable = in.below(table.size() + 1);
  const auto long_length = is_long ? in.pick<std::uint32_t>({0, 1, 16 * kMiB, FakeDriver::kRamSize}) : 0;
  for (std::size_t i = 0; i < table.size(); ++i) {
    const auto flags = (i < readable ? 0 : Descriptor::kWrite) | (i + 1 < table.size() ? Descriptor::kNext : 0);
    auto& entry = table[i];
    entry = {GuestAddr{0}, long_length, static_cast<std::uint16_t>(flags), static_cast<std::uint16_t>(i + 1)};
    if (is_long && i + 1 < table.size()) continue;
    entry = {any_place(in), in.spoil(in.below(40)), in.spoil(entry.flags), in.spoil(entry.next)};
  }
  return table;
}

void submit(Input& in, FakeDriver& driver) {
  auto table = any_chain(in);
  if (in.below(3) == 1) {
    std::memcpy(driver.memory().slice(kTable, kPageSize).data(), table.data(), 16 * table.size());
    const auto length = in.spoil(static_cast<std::uint32_t>(16 * table.size()));
    table = {{kTable, length, in.spoil(Descriptor::kIndirect), 0}};
    if (in.flag()) table.insert(table.begin(), {any_place(in), in.below(8), Descriptor::kNext, 1});
  }
  const auto queue = in.below(2);
  driver.submit_raw(queue, table, in.spoil<std::uint16_t>(0));
}

void access_register(Input& in, FakeDriver& driver) {
  const auto offset = in.spoil<std::uint64_t>(4ULL * in.below(0x44)) % VirtioMmio::kWindowSize;
  const auto size = in.rarely() ? 1 + in.below(8) : 4;
  std::uint64_t value = in.flag() ? static_cast<std::uint64_t>(any_place(in)) : in.spoil(in.below(17));
  const auto data = std::as_writable_bytes(std::span{&value, 1}).first(size);
  const auto before = driver.transport().state();
  if (in.flag()) {
    driver.transport().read(offset, data);
    require(encode(driver.transport().state()) == encode(before), "a read changes nothing");
    return;
  }
  driver.transport().write(offset, data);
  const auto after = driver.transport().state();
  if (after.status == 0 || (before.status & virtio::kStatusDriverOk) == 0) return;
  require((after.status & before.status) == before.status, "only a reset clears a status bit");
  for (std::size_t i = 0; i < after.queues.size(); ++i) {
    require(encode(after.queues[i].layout) == encode(before.queues[i].layout), "a live queue stays where it is");
  }
}

void start(Input& in, FakeDriver& driver) {
  const auto unwanted = in.pick<std::uint64_t>({0, 0, virtio::kFeatureEventIndex, virtio::kFeatureIndirect});
  driver.negotiate(in.spoil(Checker::driver_may_choose() & ~unwanted));
  driver.set_up_queues();
  if (in.below(4) == 1) driver.write(Register::kQueueSize, in.spoil(1U << in.below(9)));
  while (in.below(4) == 1) access_register(in, driver);
  if (!in.rarely()) driver.go();
}

}  // namespace

unsigned virtqueue(std::string_view bytes) {
  Input in{bytes};
  EventLoop loop;
  Checker device;
  FakeDriver driver{loop, device};
  device.driver = &driver;
  start(in, driver);
  while (!in.empty()) {
    switch (in.below(12)) {
      case 0: start(in, driver); break;
      case 1:
      case 2: access_register(in, driver); break;
      case 3: driver.set_used_event(0, in.spoil(driver.completed_count(0))); break;
      case 4: driver.set_available_index(1, in.spoil(driver.completed_count(1))); break;
      case 5: loop.run_ready(); break;
      case 6:
        // Whatever a driver has done, a restore takes it.
        loop.run_ready();
        driver.restore_onto(device, decode<TransportState>(encode(driver.transport().state())));
        break;
      default: submit(in, driver);
    }
  }
  return device.served;
}

}  // namespace thaw::fuzz
