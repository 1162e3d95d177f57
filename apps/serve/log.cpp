#include "apps/serve/log.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <mutex>

#include "base/text.h"

namespace thaw::serve {

namespace chrono = std::chrono;

std::string format_moment(Moment moment) {
  constexpr Moment kFirst = chrono::sys_days{chrono::year{1} / 1 / 1},
                   kLast = chrono::sys_days{chrono::year{9999} / 12 / 31};
  moment = std::clamp(moment, kFirst, kLast);
  const auto whole = chrono::floor<chrono::seconds>(moment);
  const std::time_t seconds = whole.time_since_epoch().count();
  std::tm parts{};
  ::gmtime_r(&seconds, &parts);
  std::array<char, 32> rest{};
  std::strftime(rest.data(), rest.size(), "-%m-%dT%H:%M:%S.", &parts);
  return concat(concat(11'900 + parts.tm_year).substr(1), rest.data(),
                concat(1000 + (moment - whole).count()).substr(1), 'Z');
}

std::optional<Moment> parse_moment(const std::string& text) {
  std::tm parts{}, zone{};
  const char* after = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (after == nullptr) return std::nullopt;
  const std::string rest = after;
  const auto digits = rest.starts_with('.') ? rest.substr(1, rest.find_first_not_of("0123456789", 1) - 1) : "";
  after = ::strptime(after + (rest.starts_with('.') ? digits.size() + 1 : 0), "%z", &zone);
  if (after == nullptr || *after != '\0') return std::nullopt;
  const auto fraction = chrono::milliseconds{parse_number((digits + "000").substr(0, 3)).value_or(0)};
  return Moment{chrono::seconds{::timegm(&parts) - zone.tm_gmtoff}} + fraction;
}

// In one write, so that lines do not mix. A log that nobody reads stops nothing: its lines are counted instead.
void log_event(std::string_view event, const Json& details) {
  static std::mutex mutex;
  static std::uint64_t dropped = 0;
  Json line{{"time", format_moment(wall_clock())}, {"event", event}};
  line.update(details);
  const std::lock_guard lock{mutex};
  if (dropped != 0) line["lines_dropped"] = dropped;
  const auto text = dump(line) + '\n';
  pollfd room{.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
  const bool is_written = ::poll(&room, 1, 0) > 0 &&
                          retry_interrupted([&] { return ::write(STDERR_FILENO, text.data(), text.size()); }) > 0;
  dropped = is_written ? 0 : dropped + 1;
}

}  // namespace thaw::serve
