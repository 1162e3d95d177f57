#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// What can befall a process that stores something.
namespace thaw::test {

// Runs `work` in a child, which is killed before call number `nth`, from 0, of those that might change a file.
// Returns false if it ended first.
bool killed_before_call(unsigned nth, const std::function<void()>& work);

// Runs a program, which is killed before the first call of its main thread at which `condition` holds.
bool killed_when(const std::function<bool()>& condition, const std::vector<std::string>& argv);

// What `work` flushes and renames, in order: "flush PATH" and "rename".
std::vector<std::string> flushes_and_renames(const std::function<void()>& work);

// Runs `test` in a child that has a network of its own, which leads nowhere. That child's failures fail the test.
void with_only_loopback(const std::function<void()>& test);

// A small tmpfs, which only the child that runs `test` sees. That child's failures fail the test.
class SmallDisk {
 public:
  static void mounted_at(const std::string& path, const std::function<void(const SmallDisk&)>& test,
                         const std::string& size = "16m");

  // From now on, only so many more can be used.
  void leave_pages(std::uint64_t count) const;
  void leave_files(std::uint64_t count) const;
  void leave_plenty() const;

 private:
  SmallDisk(std::string path, std::string plenty) : path_{std::move(path)}, plenty_{std::move(plenty)} {}
  void remount(const std::string& options) const;

  std::string path_, plenty_;
};

}  // namespace thaw::test
