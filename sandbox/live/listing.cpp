#include <array>
#include <ctime>

#include "base/json.h"
#include "thaw/live.h"

namespace thaw {

std::string Listing::json() const {
  constexpr std::array kStates{"running", "paused", "saved"};
  Json object{{"name", name}, {"state", kStates.at(static_cast<std::size_t>(state))}};
  if (problem.empty()) {
    const auto seconds = std::chrono::system_clock::to_time_t(created);
    std::tm utc{};
    std::array<char, 64> text{};
    std::strftime(text.data(), text.size(), "%FT%TZ", ::gmtime_r(&seconds, &utc));
    object.update({{"image", image},
                   {"memory_bytes", memory_bytes},
                   {"disk_bytes", disk_bytes},
                   {"cpus", cpus},
                   {"created", text.data()},
                   {"ports", Json::array()}});
    for (const auto& port : ports) {
      object["ports"].push_back(
          {{"address", port.address}, {"host_port", port.host_port}, {"guest_port", port.guest_port}});
    }
  } else {
    object["problem"] = problem;
  }
  return dump(object);
}

}  // namespace thaw
