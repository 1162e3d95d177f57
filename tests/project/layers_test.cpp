#include <filesystem>
#include <map>
#include <sstream>

#include "base/units.h"
#include "tests/support/matchers.h"

// The folders are the process boundaries: no device code runs in an embedder, and none of ours but the init in a guest.
namespace thaw::test {
namespace {

namespace fs = std::filesystem;
using Prefixes = std::vector<std::string_view>;

// The first folder that holds a file decides what it may include, beside the standard library and the system's headers.
const std::vector<std::pair<std::string_view, Prefixes>> kLayers{
    {"base/sealed_file.cpp", {"base/", "xxhash.h"}},
    {"base/json.h", {"base/", "nlohmann/"}},
    {"base/", {"base/"}},
    {"devices/", {"base/", "devices/", "asio/"}},
    {"vmm/protocol.h", {"base/"}},
    {"vmm/kvm/api.h", {"linux/kvm.h"}},
    {"vmm/", {"base/", "devices/", "vmm/", "asio/"}},
    {"guest/protocol", {"base/", "guest/protocol.h"}},
    {"guest/", {"base/", "guest/"}},
    {"sandbox/include/", {"thaw/"}},
    {"sandbox/images/packer/",
     {"base/", "sandbox/images/", "sandbox/store/bytes.h", "guest/protocol", "thaw/", "nlohmann/", "archive.h",
      "archive_entry.h", "zlib.h"}},
    {"sandbox/network/proxy/", {"base/", "sandbox/network/", "guest/protocol", "thaw/", "boost/"}},
    {"sandbox/", {"base/", "sandbox/", "thaw/", "guest/protocol", "vmm/protocol.h", "asio/", "nlohmann/", "xxhash.h"}},
    {"apps/", {"base/", "apps/", "thaw/", "asio/", "boost/", "zlib.h"}},
};

const Prefixes kGoverned{"base/",     "devices/", "vmm/",        "guest/",  "sandbox/", "thaw/",
                         "apps/",     "bench/",   "tests/",      "../",     "asio/",    "boost/",
                         "nlohmann/", "xxhash.h", "linux/kvm.h", "archive", "zlib.h"};

bool starts_with_any(std::string_view text, const Prefixes& prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

std::vector<std::string> violations(const std::string& file, const std::string& source) {
  const auto layer = std::ranges::find_if(kLayers, [&](const auto& entry) { return file.starts_with(entry.first); });
  std::vector<std::string> found;
  std::istringstream lines{source};
  for (std::string line; std::getline(lines, line);) {
    if (line.find("ioctl(") != std::string::npos && line.find("UFFDIO_") == std::string::npos &&
        line.find("PAGEMAP_SCAN") == std::string::npos && file.starts_with("vmm/") && !file.starts_with("vmm/kvm/")) {
      found.push_back(line);
    }
    if (!line.starts_with("#include")) continue;
    const auto start = line.find_first_of("\"<");
    const auto header = line.substr(start + 1);
    const bool governed = line[start] == '"' || starts_with_any(header, kGoverned);
    if (governed && !starts_with_any(header, layer->second)) found.push_back(line);
  }
  return found;
}

TEST(Layers, EveryIncludeKeepsToTheTable) {
  for (const char* folder : {"base", "devices", "vmm", "guest", "sandbox", "apps"}) {
    int files = 0;
    for (const auto& entry : fs::recursive_directory_iterator{checked_out(folder)}) {
      if (entry.path().extension() != ".h" && entry.path().extension() != ".cpp") continue;
      const auto file = entry.path().lexically_relative(checked_out("")).string();
      EXPECT_THAT(violations(file, read_file(entry.path(), kMiB)), ::testing::IsEmpty()) << file;
      ++files;
    }
    EXPECT_GT(files, 0) << folder;
  }
}

TEST(Layers, TheCheckSeesABreach) {
  EXPECT_EQ(violations("devices/a.cpp", "#include <linux/kvm.h>\n#include <vector>").size(), 1U);
  EXPECT_EQ(violations("sandbox/a.cpp", "#include \"vmm/machine.h\"\n#include \"vmm/protocol.h\"").size(), 1U);
  EXPECT_EQ(violations("apps/a.cpp", "#include \"sandbox/vm/vm.h\"\n#include \"sibling.h\"").size(), 2U);
  EXPECT_EQ(violations("sandbox/images/a.cpp", "#include <archive.h>\n#include <zlib.h>").size(), 2U);
  EXPECT_EQ(violations("vmm/a.cpp", "::ioctl(fd, 0);").size(), 1U);
}

}  // namespace
}  // namespace thaw::test
