#include "sandbox/images/packer/progress.h"

#include "base/units.h"
#include "sandbox/images/pack_request.h"

namespace thaw::images {
namespace {

constexpr std::chrono::seconds kInterval{2};
constexpr std::size_t kMaxReport = 2000;  // An image chooses the names that a message quotes.

std::string shortened(std::string_view text) {
  return text.size() <= kMaxReport
             ? std::string{text}
             : concat(text.substr(0, kMaxReport / 2), "...", text.substr(text.size() - kMaxReport / 2));
}

}  // namespace

void Progress::begin(std::string step, std::uint64_t total_bytes) {
  step_ = std::move(step);
  done_ = 0;
  total_ = total_bytes;
  due_ = std::chrono::steady_clock::now() + kInterval;
  report(step_);
}

void Progress::reach(std::uint64_t bytes) {
  done_ = bytes;
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return;
  due_ = now + kInterval;
  const auto whole = total_ == 0 ? "" : concat(" of ", round_up(total_, kMiB) / kMiB);
  report(concat(step_, ": ", done_ / kMiB, whole, " MiB"));
}

void Progress::report(std::string_view text) const {
  if (!rpc::send(socket_, rpc::Progress{shortened(text)})) throw HostError{"nobody waits for the image any more"};
}

// A call that fails for no shortage has nearly always met a source that cannot be read.
void Progress::fail(const std::exception& error) const {
  const auto kind = kind_of(error) == ErrorKind::kCapacity ? ErrorKind::kCapacity : ErrorKind::kRequest;
  rpc::send(socket_, rpc::Failed{kind, shortened(error.what())});
}

}  // namespace thaw::images
