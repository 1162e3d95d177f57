#pragma once

#include <map>
#include <mutex>
#include <string>

#include "apps/serve/description.h"
#include "base/unique_fd.h"
#include "thaw/live.h"

namespace thaw::serve {

// Paused sandboxes and snapshots. Each is a saved sandbox of libthaw's, and a private file with its description.
// Any thread may use this.
class RecordStore {
 public:
  static constexpr std::size_t kMaxStored = 1000;
  static constexpr std::string_view kPausedPrefix = "paused-";

  static std::string paused_name(const std::string& id) { return std::string{kPausedPrefix} + id; }

  // Takes the first records in the home that no other server holds. A file that cannot be read is logged, and left.
  explicit RecordStore(const Locations& locations);

  std::map<std::string, Description> all() const;  // By the saved sandbox's name.
  std::optional<Description> find(const std::string& name) const;
  bool is_saved(const std::string& name) const;  // By anybody.

  // If `save` throws, or this does before it, what had the name is as it was.
  void keep(const std::string& name, const Description& description, const std::function<void()>& save);
  bool remove(const std::string& name);

 private:
  void write(const std::string& name, const Description& description) const;

  LiveSandboxes saved_;
  std::string folder_;
  UniqueFd lock_;
  mutable std::mutex mutex_;
  std::map<std::string, Description> entries_;
};

}  // namespace thaw::serve
