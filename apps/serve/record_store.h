#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "apps/serve/description.h"
#include "base/unique_fd.h"
#include "thaw/live.h"

namespace thaw::serve {

// What the server knows of its paused sandboxes and its snapshots, in a private file for each. libthaw stores their
// guests: a snapshot is a saved sandbox. Any thread may use this.
class RecordStore {
 public:
  static constexpr std::size_t kMaxStored = 1000;
  static constexpr std::string_view kPausedPrefix = "paused-";
  static std::string paused_name(const std::string& id) { return std::string{kPausedPrefix} + id; }

  // Takes the first folder in the home that no other server holds. A file that cannot be read is logged, and left.
  explicit RecordStore(const Locations& locations);

  std::map<std::string, Description> all() const;  // By their names.
  std::optional<Description> find(const std::string& name) const;

  // The record goes first, since a guest without one could not be reached. If either fails, the old record stays.
  void keep(const std::string& name, const Description& description, const std::function<void()>& store_guest);
  bool remove(const std::string& name);

 private:
  void load(const std::string& name);
  std::string path_of(const std::string& name) const;
  void write(const std::string& name, const Description& description);

  LiveSandboxes live_;
  std::string folder_;
  UniqueFd lock_;

  mutable std::mutex mutex_;
  std::map<std::string, Description> entries_;
};

}  // namespace thaw::serve
