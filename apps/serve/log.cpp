#include "apps/serve/log.h"

#include <unistd.h>

#include "apps/serve/times.h"

namespace thaw::serve {

// In one write, so that lines do not mix. A log that cannot be written stops nothing.
void log_event(std::string_view event, const Json& details) {
  Json line{{"time", format_moment(wall_clock())}, {"event", event}};
  line.update(details);
  const auto text = dump(line) + '\n';
  retry_interrupted([&] { return ::write(STDERR_FILENO, text.data(), text.size()); });
}

}  // namespace thaw::serve
