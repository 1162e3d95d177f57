#include "tests/support/tar.h"

#include <numeric>

#include "base/units.h"

namespace thaw::test {
namespace {

constexpr std::size_t kTarBlock = 512;

std::string header_of(const Member& member, std::size_t size) {
  std::string header(kTarBlock, '\0');
  const auto put_text = [&](std::size_t at, std::string_view text) { header.replace(at, text.size(), text); };
  const auto put_number = [&](std::size_t at, std::size_t digits, std::uint64_t number) {
    for (; digits > 0; number /= 8) header[at + --digits] = static_cast<char>('0' + number % 8);
  };
  put_text(0, member.path);
  put_number(100, 7, member.mode);
  put_number(108, 7, member.uid);
  put_number(116, 7, member.gid);
  put_number(124, 11, size);
  put_number(136, 11, kMemberTime);
  put_text(148, "        ");
  header[156] = member.type;
  if (member.type != Member::kFile) put_text(157, member.contents);
  put_text(257, "ustar");
  put_text(263, "00");
  put_number(148, 6, std::accumulate(header.begin(), header.end(), 0U, [](unsigned sum, char byte) {
               return sum + static_cast<unsigned char>(byte);
             }));
  return header;
}

}  // namespace

std::string tar_of(const std::vector<Member>& members) {
  std::string tar;
  for (const auto& member : members) {
    const auto contents = member.type == Member::kFile ? member.contents : "";
    tar += header_of(member, contents.size()) + contents;
    tar.resize(round_up(tar.size(), kTarBlock));
  }
  return tar + std::string(2 * kTarBlock, '\0');
}

}  // namespace thaw::test
