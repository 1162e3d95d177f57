#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "base/unique_fd.h"

namespace thaw::jail {

// How the name of each of our cgroups begins.
constexpr std::string_view kCgroupPrefix = "thaw-vmm-";

struct Bounds {
  std::uint32_t cpus = 0, tasks = 0;
  std::uint64_t memory_bytes = 0;
};

// A cgroup for one monitor. Destroy it after the process. If we end first, `thaw-sweeper` ends and removes it.
class Cgroup {
 public:
  // Throws RequestError if the host has none to give.
  Cgroup(const std::string& sweeper, const Bounds& bounds);
  Cgroup(const Cgroup&) = delete;
  Cgroup& operator=(const Cgroup&) = delete;
  ~Cgroup();

  UniqueFd open() const;
  bool ran_out_of_memory() const;

  // A file in memory stays on the account of the cgroup that wrote it. This allows for those that are left, and more.
  void make_room_for_files(std::uint64_t bytes);

 private:
  void make(const std::string& prefix, const Bounds& bounds);

  std::string path_;
  std::uint64_t memory_bytes_;
  std::mutex mutex_;
  std::uint64_t file_bytes_ = 0;
};

}  // namespace thaw::jail
