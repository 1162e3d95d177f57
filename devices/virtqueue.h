#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "devices/buffers.h"
#include "devices/guest_memory.h"

namespace thaw {

struct QueueLayout {
  std::uint32_t size = 0;
  GuestAddr descriptors{}, available{}, used{};
  void fields(auto& codec) { codec(size, descriptors, available, used); }
};

struct QueueState {
  QueueLayout layout;
  bool ready = false;
  // Requests complete in order, before the next is taken, so one index serves both rings.
  std::uint16_t next = 0;
  void fields(auto& codec) { codec(layout, ready, next); }
};

// A descriptor chain that has been checked whole. It is valid until the queue's next `peek`.
struct VirtioRequest {
  std::uint16_t head = 0;
  Reader reader;
  Writer writer;
};

// A split virtqueue. No request is ever in flight, so a reset or a snapshot has nothing to wait for.
class Virtqueue {
 public:
  static constexpr std::uint32_t kMaxSize = 256;

  Virtqueue(GuestMemory memory, const QueueState& state, std::uint64_t features);
  QueueState state() const { return {.layout = layout_, .ready = true, .next = next_}; }

  // The oldest request, which stays in the queue until it is completed. If there is none, asks the driver for a kick.
  std::optional<VirtioRequest> peek();
  void complete(const VirtioRequest& request, std::size_t bytes_written);

  // Whether the driver wants to hear of what was completed since the last call.
  bool take_interrupt();

 private:
  std::uint16_t pending() const;
  VirtioRequest read_chain(std::uint16_t head);

  GuestMemory memory_;
  QueueLayout layout_;
  bool event_index_, indirect_;
  std::uint16_t next_, announced_;
  std::vector<iovec> pieces_;
};

}  // namespace thaw
