#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

// Between libthaw and its `thaw-packer JOB IMAGE REPORTS [SOURCE]`. The arguments are descriptors: of the encoded job,
// of an empty file for the image, of a pipe, and of the source if that is a file, a folder or a stream.
namespace thaw::images {

struct Job {
  void fields(auto& codec) { codec(has_layers, reference, size_limit, patience, insecure, work_folder, environment); }

  bool has_layers = false;  // Or else the source may also be the root itself.
  std::string reference;    // For skopeo; or else the tag of one of a container's images, if any.
  std::uint64_t size_limit = 0;
  std::chrono::milliseconds patience{};
  bool insecure = false;
  std::string work_folder;
  std::vector<std::string> environment;  // For skopeo, which finds its logins and proxies there.
};

// A report is a line that starts with one of these. Either of the last two is the packer's last.
constexpr char kProgress = 'P', kDigest = 'D', kFailure = 'F';

}  // namespace thaw::images
