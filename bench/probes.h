#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

// What the host's kernel can tell of a monitor, from outside, so that all are measured alike.
namespace thaw::bench {

// Since the process began. KVM's own counts need its debugfs, which is usually root's.
struct Counters {
  std::optional<double> vm_exits, guest_faults;
  double minor_faults = 0, major_faults = 0;
};
Counters read_counters(pid_t pid);

struct MemoryUse {
  double pss_bytes = 0;
  double own_rss_bytes = 0;  // All but the mappings of guest RAM.
};
MemoryUse read_memory_use(pid_t pid, std::uint64_t guest_bytes);

// MemAvailable, with the free pages that each CPU keeps to itself, which it leaves out.
double available_memory();

// Of the files in a folder.
void evict_from_cache(const std::string& folder);
double cached_bytes(const std::string& folder);
double stored_bytes(const std::string& folder);
void flush_to_disk(const std::string& folder);
bool is_in_memory(const std::string& folder);

// The text after "label:" in a file like /proc/meminfo, or nothing.
std::string field_of(const std::string& path, std::string_view label);

}  // namespace thaw::bench
