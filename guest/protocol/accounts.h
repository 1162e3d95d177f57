#pragma once

#include <ranges>
#include <string>
#include <vector>

#include "base/text.h"
#include "base/units.h"

// A guest's /etc/passwd and /etc/group, for its init and for the host.
namespace thaw {

constexpr std::size_t kMaxAccountTable = 16 * kMiB;

// A line's fields. Each of these is there, if only empty.
using AccountEntry = std::vector<std::string>;
constexpr std::size_t kNameField = 0, kIdField = 2, kGroupField = 3, kMembersField = 3, kHomeField = 5;

inline std::vector<AccountEntry> parse_accounts(std::string_view table) {
  std::vector<AccountEntry> entries;
  for (const auto& line : split_at(table, "\r\n")) {
    AccountEntry entry;
    for (const auto field : std::views::split(line, ':') | std::views::take(kHomeField + 1)) {
      entry.emplace_back(field.begin(), field.end());
    }
    if (entry.size() <= kIdField) continue;
    entry.resize(kHomeField + 1);
    entries.push_back(std::move(entry));
  }
  return entries;
}

}  // namespace thaw
