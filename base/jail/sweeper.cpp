#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>

#include "base/jail/cgroup.h"

// `thaw-sweeper PREFIX 3`: waits until that pipe closes, and then ends and removes each cgroup whose path begins with
// PREFIX. A monitor cannot remove its own, its owner may be killed, and one that is taken over would not end by itself.
// It starts beside each `thaw run`, so it keeps to the C library.
namespace {

constexpr int kLifeline = 3, kFailed = 125;
constexpr timespec kPause{.tv_sec = 0, .tv_nsec = 10'000'000};
constexpr int kMostPauses = 60'000;

// A group that is empty for so long has lost its sweeper too.
constexpr std::time_t kAbandonedSeconds = 60;

// Returns false while it has a process.
bool remove_group(const char* name) {
  if (::rmdir(name) == 0 || errno != EBUSY) return true;
  const thaw::UniqueFd group{::open(name, O_PATH | O_DIRECTORY)};
  if (!group) return false;
  const thaw::UniqueFd trigger{::openat(group.get(), "cgroup.kill", O_WRONLY)};
  [[maybe_unused]] const bool is_killed = trigger && ::write(trigger.get(), "1", 1) == 1;
  return false;
}

void remove_if_abandoned(const char* name) {
  struct stat status{};
  if (::stat(name, &status) == 0 && status.st_mtime + kAbandonedSeconds < std::time(nullptr)) {
    ::rmdir(name);
  }
}

// Returns whether all of ours are gone.
bool sweep(DIR* parent, std::string_view ours, bool is_first) {
  bool is_clean = true;
  ::rewinddir(parent);
  while (const auto* entry = ::readdir(parent)) {  // NOLINT(concurrency-mt-unsafe): there is one thread.
    const char* name = static_cast<const char*>(entry->d_name);
    if (std::string_view{name}.starts_with(ours)) {
      is_clean = remove_group(name) && is_clean;
    } else if (is_first && std::string_view{name}.starts_with(thaw::jail::kCgroupPrefix)) {
      remove_if_abandoned(name);
    }
  }
  return is_clean;
}

}  // namespace

int main(int argc, char** argv) {
  char* slash = argc == 3 && std::strcmp(argv[2], "3") == 0 ? std::strrchr(argv[1], '/') : nullptr;
  if (slash == nullptr || !std::string_view{slash + 1}.starts_with(thaw::jail::kCgroupPrefix)) {
    std::fputs("thaw-sweeper: this removes a program's cgroups after its end, and cannot be run by hand\n", stderr);
    return kFailed;
  }
  // A service that is stopped gets these in all its processes at once, but not in its monitors.
  for (const int number : {SIGTERM, SIGHUP, SIGINT}) std::signal(number, SIG_IGN);
  *slash = '\0';
  char byte = 0;
  if (::chdir(argv[1]) != 0 || ::read(kLifeline, &byte, 1) != 0) return kFailed;
  DIR* parent = ::opendir(".");
  if (parent == nullptr) return kFailed;
  int pauses = 0;
  for (; pauses < kMostPauses && !sweep(parent, slash + 1, pauses == 0); ++pauses) ::nanosleep(&kPause, nullptr);
  ::closedir(parent);
  return pauses < kMostPauses ? 0 : kFailed;
}
