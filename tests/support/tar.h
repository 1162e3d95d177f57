#pragma once

#include <string>
#include <vector>

namespace thaw::test {

// Of a tar file. It is written as it is given, however wrong.
struct Member {
  enum Type : char { kFile = '0', kHardLink = '1', kLink = '2', kDevice = '3', kFolder = '5', kPipe = '6' };
  std::string path;
  std::string contents;  // Or a link's target.
  Type type = kFile;
  unsigned mode = 0755, uid = 0, gid = 0;
};
constexpr int kMemberTime = 1'700'000'000;

std::string tar_of(const std::vector<Member>& members);

}  // namespace thaw::test
